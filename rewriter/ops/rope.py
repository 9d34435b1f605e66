"""Rotary position embedding."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rewriter.ops.numerics import precise
from rewriter.ops.op import Op
from rewriter.ops.samples import PAIRINGS, Draw, Sample


def quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    """Maps each pair of channels `(a, b)` to `(-b, a)`. Pairs are neighbours, or half a head apart."""
    axis = -1 if interleaved else -2
    pairs = x.unflatten(-1, (-1, 2) if interleaved else (2, -1))
    return torch.cat([-pairs.narrow(axis, 1, 1), pairs.narrow(axis, 0, 1)], axis).flatten(-2)


@Op
def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`x * cos + quarter_turn(x) * sin`. The tables have x's width and broadcast to it."""
    return (precise(x) * cos + precise(quarter_turn(x, interleaved)) * sin).to(x.dtype)


@rope.register_samples
def _(draw: Draw) -> Iterator[Sample]:
    for note, interleaved in PAIRINGS.items():
        yield Sample((draw.by_head(), *draw.tables(), interleaved), note)


@rope.register_flops
def _(x: Tensor, **_: Any) -> int:
    return 3 * x.numel()
