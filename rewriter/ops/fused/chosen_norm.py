"""A modulated norm whose scale and shift are chosen for each token."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from rewriter import ops
from rewriter.ops.fused.chosen_residual import chosen
from rewriter.ops.op import Op
from rewriter.ops.samples import Draw, Sample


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
    """`modulated_norm`."""
    return ops.modulated_norm(x, chosen(choice, scale), chosen(choice, shift), weight, bias, eps, rms)


@chosen_norm.register_samples
def _(draw: Draw) -> Iterator[Sample]:
    yield Sample((draw.rows(), draw.choice(), draw.two_rows(), draw.two_rows(), None, None, 1e-6, False))


@chosen_norm.register_flops
def _(x: Tensor, **_: Any) -> int:
    return ops.modulated_norm.flops(x=x)
