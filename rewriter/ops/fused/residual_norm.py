"""A gated residual together with the modulated norm after it."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from rewriter.ops.fused.chosen_norm import chosen_norm
from rewriter.ops.fused.chosen_residual import chosen_residual
from rewriter.ops.op import Op
from rewriter.ops.samples import Draw, Sample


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
