"""The error policy: against higher precision, a rewrite may have 1.5 times the original's error."""

import math
from collections.abc import Sequence
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from rewriter._torch import pytree

ALLOWED_RATIO = 1.5
FLOOR = 1e-5  # fp32 sums in another order differ by this much, however exact the original happened to be


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(values) if isinstance(x, Tensor)]


def tensors_in(output: Any, depth: int = 3) -> list[Tensor]:
    """It looks inside dataclasses, and inside other objects too if there is nothing else."""
    found = _tensors(output)
    for leaf in pytree.tree_leaves(output) if depth else ():
        if not isinstance(leaf, Tensor) and (is_dataclass(leaf) or not _tensors(output)):
            found += tensors_in(list(getattr(leaf, "__dict__", {}).values()), depth - 1)
    return found


def error(actual: Any, exact: Any, original: Any = None) -> float:
    """The largest relative L2 error of any tensor, wherever `exact` and `original` are finite.

    It is infinite if they agree on an infinity that `actual` lacks.
    """
    trees = [_tensors(actual), _tensors(exact), _tensors(exact if original is None else original)]
    if len({len(tree) for tree in trees}) > 1:
        return math.inf
    return max((_error(*tensors) for tensors in zip(*trees, strict=True)), default=0.0)


def _error(actual: Tensor, exact: Tensor, original: Tensor) -> float:
    if actual.shape != exact.shape:
        return math.inf
    difference = size = 0.0
    # In slices and on the CPU: fp64 copies are large, and some devices have no fp64.
    for a, b, c in zip(*map(_slices, (actual, exact, original)), strict=True):
        a, b, c = (x.cpu().to(torch.complex128 if x.is_complex() else torch.float64) for x in (a, b, c))
        if (b.isinf() & (b == c) & (a != b)).any():  # an infinity that is meant, as in masked scores
            return math.inf
        known = b.isfinite() & c.isfinite()
        known &= ~(_is_fill(torch.where(known, c, 0)) & ((a - b).abs() <= 0.01 * b.abs()))
        difference += float(torch.where(known, a - b, 0).norm()) ** 2
        size += float(torch.where(known, b, 0).norm()) ** 2
    return math.inf if math.isnan(difference) else math.sqrt(difference / (size or 1))


def _is_fill(x: Tensor) -> Tensor:
    """A huge value that is repeated, such as -1e9, would drown the error of everything else."""
    sizes = x.abs()
    is_largest = sizes == sizes.max().clamp(min=1e4) if len(x) else sizes > 0
    return is_largest & (is_largest.sum() > 1)


def _slices(x: Tensor) -> Sequence[Tensor]:
    return (x if x.layout == torch.strided else x.to_dense()).detach().flatten().split(1 << 18)


def is_within_policy(new_error: float, old_error: float) -> bool:
    return new_error <= max(FLOOR, ALLOWED_RATIO * old_error)
