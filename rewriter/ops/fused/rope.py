"""What stands between an attention's projections and the attention: QK-norm, RoPE and the join of several streams."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rewriter import ops
from rewriter.ops.op import Op
from rewriter.ops.samples import PAIRINGS, Draw, Sample


@Op
def joint_rope(
    streams: Sequence[Tensor], cosines: Sequence[Tensor], sines: Sequence[Tensor], interleaved: bool, axis: int
) -> Tensor:
    """Each stream after RoPE, joined along `axis`."""
    return torch.cat([ops.rope(*operands, interleaved) for operands in zip(streams, cosines, sines, strict=True)], axis)


@joint_rope.register_samples
def _(draw: Draw) -> Iterator[Sample]:
    streams, tables = [draw.by_head()[:, :9], draw.by_head()], [[table[-9:], table] for table in draw.tables()]
    for note, interleaved in PAIRINGS.items():
        yield Sample((streams, *tables, interleaved, -3), note)


@joint_rope.register_flops
def _(streams: Sequence[Tensor], **_: Any) -> int:
    return sum(ops.rope.flops(x=x) for x in streams)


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


@Op
def norm_rope_qkv(
    queries: Sequence[Tensor],
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    query_weights: Sequence[Tensor | None],
    key_weights: Sequence[Tensor | None],
    cosines: Sequence[Tensor | None],
    sines: Sequence[Tensor | None],
    eps: float,
    interleaved: bool,
    axis: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """An attention's operands: `norm_rope` by head of the queries and of the keys, and the values joined likewise."""
    rest = cosines, sines, eps, 1, interleaved, axis
    return norm_rope(queries, query_weights, *rest), norm_rope(keys, key_weights, *rest), torch.cat(list(values), axis)


@norm_rope_qkv.register_samples
def _(draw: Draw) -> Iterator[Sample]:
    streams = [[draw.by_head(9), draw.by_head()] for _ in range(3)]
    weights = [[draw(draw.head_size), draw(draw.head_size)] for _ in range(2)]
    tables = [[table[-9:], table] for table in draw.tables()]
    for note, interleaved in PAIRINGS.items():
        yield Sample((*streams, *weights, *tables, 1e-6, interleaved, -3), note)


@norm_rope_qkv.register_flops
def _(queries: Sequence[Tensor], keys: Sequence[Tensor], **_: Any) -> int:
    return norm_rope.flops(streams=[*queries, *keys])
