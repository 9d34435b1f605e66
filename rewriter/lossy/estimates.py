"""How much harm 8 bits do in one linear: to its own result, and to its block's."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rewriter._torch import pytree
from rewriter.numerics.snapshot import Replay

_MOST_BLOCK_RUNS = 16  # in a block with more linears, each one's own error stands for its effect
_SAMPLED_ROWS = 256
_PARTS = 16


def row_error(actual: Tensor, exact: Tensor) -> float:
    """The root mean square of the rows' relative errors, since a few huge tokens must not hide the others."""
    sizes, errors = torch.cat(list(map(_row_norms, in_parts(actual), in_parts(exact))), dim=1)
    usual = sizes.sum() / (sizes > 0).sum().clamp(min=1) / 10
    return float((errors / sizes.clamp(min=usual).clamp(min=1e-30)).square().mean().sqrt().nan_to_num(1e9, 1e9))


def _row_norms(actual: Tensor, exact: Tensor) -> Tensor:
    actual, exact = actual.float(), exact.float()
    is_known = exact.isfinite().all(1, keepdim=True)
    return torch.stack([torch.where(is_known, x, 0).norm(dim=1) for x in (exact, actual - exact)])


def in_parts(values: Tensor) -> Sequence[Tensor]:
    """Its rows, so that work in fp32 on one part takes less memory than the whole does."""
    rows = values.reshape(-1, values.size(-1))
    return rows.split(max(_SAMPLED_ROWS, -(-len(rows) // _PARTS)))


def effects_on_block(replay: Replay, exact: Any, runs: Mapping[str, Callable[..., Any]]) -> dict[str, float]:
    """Each of `runs` has one linear in 8 bits. What a block hands on has an input's shape, unlike a cache's entries."""
    if len(runs) > _MOST_BLOCK_RUNS:
        return {}
    shapes, results = {x.shape for x in replay.inputs if isinstance(x, Tensor)}, pytree.tree_leaves(exact)
    floats = [i for i, x in enumerate(results) if isinstance(x, Tensor) and x.is_floating_point() and x.dim()]
    handed_on = [i for i in floats if results[i].shape in shapes] or floats

    def effect(run: Callable[..., Any]) -> float:
        leaves = pytree.tree_leaves(replay.run(run).returned)
        return math.hypot(*(row_error(leaves[i], results[i]) for i in handed_on if results[i].numel()))

    return {name: effect(run) for name, run in runs.items()}


def sampled(values: Tensor) -> Tensor:
    rows = values.flatten(0, -2)
    step = -(-len(rows) // _SAMPLED_ROWS)
    return rows[:: step + (step % 2 == 0)].contiguous()  # an odd step, to meet every column of a grid
