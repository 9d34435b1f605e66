"""Measures one linear on its real activations: which kernel runs it, and how large its error is."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import rewriter
from rewriter._torch import pytree
from rewriter.cache.disk import cached_file, digest
from rewriter.errors import summary
from rewriter.ir.refusal import Refusal
from rewriter.lossy.arithmetic import Multiplier, group_for
from rewriter.lossy.operator import Input, Layer
from rewriter.numerics.reference import Replay
from rewriter.numerics.tolerance import error
from rewriter.plan.graph import BROKEN, PLAIN
from rewriter.timing.race import hardware, seconds_of

EXACT = "high precision"  # among the times
MOST_BLOCK_RUNS = 16  # in a block with more linears, each one's own error stands for its effect
_SAMPLED_ROWS = 256
_LEAST_WORK = 1 << 27  # products; a smaller linear is not timed
_ROUNDS = 3


def row_error(actual: Tensor, exact: Tensor) -> float:
    """The root mean square of the rows' relative errors, since a few huge tokens must not hide the others."""
    actual, exact = (x.float().reshape(-1, x.size(-1)) for x in (actual, exact))
    is_known = exact.isfinite().all(1, keepdim=True)
    sizes, errors = (torch.where(is_known, x, 0).norm(dim=1) for x in (exact, actual - exact))
    usual = sizes.sum() / (sizes > 0).sum().clamp(min=1) / 10
    return float((errors / sizes.clamp(min=usual).clamp(min=1e-30)).square().mean().sqrt().nan_to_num(1e9, 1e9))


def effects_on_block(replay: Replay, exact: Any, runs: Mapping[str, Callable[..., Any]]) -> dict[str, float]:
    """Each of `runs` has one linear in 8 bits. What a block hands on has an input's shape, unlike a cache's entries."""
    if len(runs) > MOST_BLOCK_RUNS:
        return {}
    shapes, results = {x.shape for x in replay.inputs if isinstance(x, Tensor)}, pytree.tree_leaves(exact)
    floats = [i for i, x in enumerate(results) if isinstance(x, Tensor) and x.is_floating_point() and x.dim()]
    handed_on = [i for i in floats if results[i].shape in shapes] or floats

    def effect(run: Callable[..., Any]) -> float:
        leaves = pytree.tree_leaves(replay.run(run).returned)
        return math.hypot(*(row_error(leaves[i], results[i]) for i in handed_on if results[i].numel()))

    return {name: effect(run) for name, run in runs.items()}


def sampled(values: Tensor) -> Input:
    rows = values.flatten(0, -2)
    step = -(-len(rows) // _SAMPLED_ROWS)
    return Input(rows[:: step + (step % 2 == 0)].contiguous(), None)  # an odd step, to meet every column of a grid


@dataclass
class Race:
    """For linears of one shape."""

    winner: Multiplier
    declined: dict[str, str] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)


def race(multipliers: Sequence[Multiplier], source: Input, layer: Layer, exact: Callable[[], Tensor]) -> Race:
    """The plain form comes last. The fastest of those that agree with it wins."""
    *kernels, plain = multipliers
    reasons = {kernel: why_unfit(kernel, plain, source, layer) for kernel in kernels}
    result = Race(plain, {kernel.name: reason for kernel, reason in reasons.items() if reason})
    sound = [kernel for kernel in kernels if not reasons[kernel]] or [plain]
    if source.rows * layer.weight.numel() >= _LEAST_WORK:
        result.seconds = _times(sound, source, layer, exact)
    result.winner = min(sound, key=lambda kernel: result.seconds.get(kernel.name, 0))
    for kernel in sound if result.seconds else ():
        if kernel is not result.winner:
            ratio = result.seconds[kernel.name] / result.seconds[result.winner.name]
            result.declined[kernel.name] = f"it measured {ratio:.2f} times the time of {result.winner.name}"
    return result


def why_unfit(kernel: Multiplier, plain: Multiplier, source: Input, layer: Layer) -> str:
    """It is tried on some of the weight's rows, so that the plain form is quick."""
    part = layer._replace(weight=layer.weight[:64], bias=None if layer.bias is None else layer.bias[:64])
    try:
        kernel.check(source.x, layer.weight)
        ours = Input(source.x, source.norm).afresh(kernel, part, True)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        return failure.reason if isinstance(failure, Refusal) else f"{BROKEN}: {summary(failure)}"
    theirs = Input(source.x, source.norm).afresh(plain, part, True)
    x, bias = plain.normed(source.x, source.norm).flatten(0, -2), None if part.bias is None else part.bias.float()
    exact = F.linear(x.float(), part.weight.to(x).float(), bias)
    exact = F.gelu(exact, approximate="tanh") if layer.gelu else exact
    is_right = error(ours, exact, theirs) <= 2 * error(theirs, exact, theirs) + torch.finfo(x.dtype).eps
    return "" if is_right else f"{BROKEN}: its error is over twice that of the {PLAIN} form"


def _times(kernels: Sequence[Multiplier], source: Input, layer: Layer, exact: Callable[[], Tensor]) -> dict[str, float]:
    x, group = source.x, group_for(source.x.size(-1), True)

    def in_eight_bits(kernel: Multiplier, copy: Sequence[Tensor] | None) -> Tensor:
        fresh = Input(x, source.norm)
        return fresh.times(kernel, copy, layer, group) if copy else fresh.afresh(kernel, layer, True)

    def measured() -> bytes:
        runs: dict[str, Callable[[], Tensor]] = {EXACT: exact}
        for kernel in kernels:
            copy = None if x.is_cpu else kernel.prepare(layer.weight.to(x), group)
            runs[kernel.name] = partial(in_eight_bits, kernel, copy)
        rounds = [{name: seconds_of(run, x.device) for name, run in runs.items()} for _ in range(_ROUNDS)]
        return json.dumps({name: min(times[name] for times in rounds) for name in runs}).encode()

    names = [(kernel.name, kernel.dtype) for kernel in kernels]
    key = digest(rewriter.__version__, hardware(x.device), names, x.dtype, x.shape, layer.weight.shape, layer[2:])
    return json.loads(cached_file("timings", key, measured).read_bytes())
