"""A norm with a scale and a shift that come from a condition, also known as AdaLN."""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from rewriter.ops.numerics import precise, unit_rms
from rewriter.ops.op import Op
from rewriter.ops.samples import Draw, Sample


@Op
def modulated_norm(
    x: Tensor, scale: Tensor, shift: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> Tensor:
    """`norm(x) * (1 + scale) + shift`, with LayerNorm or RMSNorm. Scale and shift broadcast to x."""
    normed = unit_rms(precise(x), eps) if rms else F.layer_norm(precise(x), x.shape[-1:], eps=eps)
    if weight is not None:
        normed = normed * weight
    if bias is not None:
        normed = normed + bias
    return (normed * (1 + precise(scale)) + shift).to(x.dtype)


@modulated_norm.register_samples
def _(draw: Draw) -> Iterator[Sample]:
    for note, tokens, rms in [("per sample", 1, False), ("per token", draw.tokens, False), ("over RMSNorm", 1, True)]:
        yield Sample((draw.rows(), draw.rows(tokens), draw.rows(tokens), None, None, 1e-6, rms), note)


@modulated_norm.register_flops
def _(x: Tensor, **_: Any) -> int:
    return 8 * x.numel()
