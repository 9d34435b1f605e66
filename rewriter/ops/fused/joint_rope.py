"""RoPE of several streams of tokens, with their join."""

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
