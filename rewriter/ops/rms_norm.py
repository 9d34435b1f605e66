"""RMSNorm."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from rewriter.ops.numerics import precise, unit_rms
from rewriter.ops.op import Op
from rewriter.ops.samples import Draw, Sample


@Op
def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * weight` over the last axis, in at least fp32, rounded to x's dtype."""
    normed = unit_rms(precise(x), eps)
    return (normed if weight is None else normed * weight).to(x.dtype)


@rms_norm.register_samples
def _(draw: Draw) -> Iterator[Sample]:
    x, weight = draw.rows(), draw(draw.width)
    yield Sample((x, weight, 1e-6))
    yield Sample((x, None, 1e-6), "no weight")
    yield Sample((x, draw.rows(), weight), "after an add", lambda a, b, weight: rms_norm(a + b, weight, 1e-6))


@rms_norm.register_flops
def _(x: Tensor, **_: Any) -> int:
    return 4 * x.numel()
