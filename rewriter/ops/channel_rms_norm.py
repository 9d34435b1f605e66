"""The RMSNorm of a convolutional network, such as a video VAE."""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from rewriter.ops.numerics import precise
from rewriter.ops.op import Op
from rewriter.ops.samples import Draw, Sample


@Op
def channel_rms_norm(x: Tensor, weight: Tensor, bias: Tensor | None, scale: float, eps: float, silu: bool) -> Tensor:
    """`x / max(|x|, eps) * scale * weight + bias`, with the length along axis 1, and then SiLU if `silu`."""
    wide = precise(x)
    normed = wide * (scale / (wide * wide).sum(1, keepdim=True).sqrt().clamp_min(eps)) * weight
    normed = normed if bias is None else normed + bias
    return (F.silu(normed) if silu else normed).to(x.dtype)


@channel_rms_norm.register_samples
def _(draw: Draw) -> Iterator[Sample]:
    x, weight = draw.rows().mT, draw(draw.width)[:, None]
    yield Sample((x, weight, None, draw.width**0.5, 1e-12, True))
    yield Sample((x, weight, draw(draw.width)[:, None], 1.0, 1e-12, False), "with a bias")


@channel_rms_norm.register_flops
def _(x: Tensor, **_: Any) -> int:
    return 8 * x.numel()
