"""QK-norm and RoPE of one or more streams of tokens, with their join."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rewriter import ops
from rewriter.ops.op import Op
from rewriter.ops.samples import PAIRINGS, Draw, Sample


@Op
def norm_rope(
    streams: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    cosines: Sequence[Tensor | None],
    sines: Sequence[Tensor | None],
    eps: float,
    norm_axes: int,
    interleaved: bool,
    axis: int,
) -> Tensor:
    """Each stream after RMSNorm over its last one or two axes and RoPE, if it has tables, joined along `axis`."""
    parts = []
    for x, weight, cos, sin in zip(streams, weights, cosines, sines, strict=True):
        normed = ops.rms_norm(x.flatten(-norm_axes), weight, eps).reshape(x.shape)
        parts.append(normed if cos is None else ops.rope(normed, cos, sin, interleaved))
    return torch.cat(parts, axis)


@norm_rope.register_samples
def _(draw: Draw) -> Iterator[Sample]:
    cos, sin = draw.tables()
    streams, weights = [draw.by_head()[:, :9], draw.by_head()], [None, draw(draw.head_size)]
    for note, interleaved in PAIRINGS.items():
        yield Sample((streams, weights, [None, cos], [None, sin], 1e-6, 1, interleaved, -3), note)


@norm_rope.register_flops
def _(streams: Sequence[Tensor], **_: Any) -> int:
    return 7 * sum(x.numel() for x in streams)
