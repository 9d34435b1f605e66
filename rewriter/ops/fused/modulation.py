"""Gated residuals and modulated norms, alone or together, whose modulation may be chosen for each token."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rewriter import ops
from rewriter.ops.op import Op
from rewriter.ops.samples import Draw, Sample


def _choose(choice: Tensor | None, rows: Sequence[Tensor]) -> Tensor:
    """A modulation operand is a list: one tensor, or the two that `choice` picks between for each token."""
    return rows[0] if choice is None or len(rows) == 1 else torch.where(choice, rows[0], rows[1])


@Op
def chosen_residual(x: Tensor, choice: Tensor | None, gate: Sequence[Tensor], y: Tensor) -> Tensor:
    """`gated_residual` with the gate that `choice` picks, rounded to x's dtype."""
    return ops.gated_residual(x, _choose(choice, gate), y).to(x.dtype)


@chosen_residual.register_samples
def _(draw: Draw) -> Iterator[Sample]:
    yield Sample((draw.rows(), draw.choice(), draw.two_rows(), draw.rows()))


@chosen_residual.register_flops
def _(x: Tensor, **_: Any) -> int:
    return ops.gated_residual.flops(x=x)


@Op
def chosen_norm(
    x: Tensor,
    choice: Tensor | None,
    scale: Sequence[Tensor],
    shift: Sequence[Tensor],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
) -> Tensor:
    """`modulated_norm`, with the scale and the shift that `choice` picks."""
    return ops.modulated_norm(x, _choose(choice, scale), _choose(choice, shift), weight, bias, eps, rms)


@chosen_norm.register_samples
def _(draw: Draw) -> Iterator[Sample]:
    yield Sample((draw.rows(), draw.choice(), draw.two_rows(), draw.two_rows(), None, None, 1e-6, False))


@chosen_norm.register_flops
def _(x: Tensor, **_: Any) -> int:
    return ops.modulated_norm.flops(x=x)


@Op
def residual_norm(
    x: Tensor,
    choice: Tensor | None,
    gate: Sequence[Tensor],
    y: Tensor,
    scale: Sequence[Tensor],
    shift: Sequence[Tensor],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
) -> tuple[Tensor, Tensor]:
    """The modulated norm of a gated residual, and that residual."""
    total = chosen_residual(x, choice, gate, y)
    return chosen_norm(total, choice, scale, shift, weight, bias, eps, rms), total


@residual_norm.register_samples
def _(draw: Draw) -> Iterator[Sample]:
    residual = draw.rows(), draw.choice(), draw.two_rows(), draw.rows()
    yield Sample((*residual, draw.two_rows(), [draw.rows(1)], None, None, 1e-6, False))


@residual_norm.register_flops
def _(x: Tensor, **_: Any) -> int:
    return chosen_residual.flops(x=x) + chosen_norm.flops(x=x)
