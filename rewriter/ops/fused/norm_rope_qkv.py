"""All that stands between an attention's projections and the attention."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rewriter.ops.fused.norm_rope import norm_rope
from rewriter.ops.op import Op
from rewriter.ops.samples import PAIRINGS, Draw, Sample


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
