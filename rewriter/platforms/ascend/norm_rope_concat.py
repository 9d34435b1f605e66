"""All that stands between the projections and a joint attention, as one of mindiesd's operators."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewriter.ir.kernel import Kernel
from rewriter.ir.nodes import same_shape, same_size, with_rank
from rewriter.ir.prologue import hoisted
from rewriter.ir.refusal import require
from rewriter.ops import fused
from rewriter.platforms.ascend.chip import Chip

NAME = "norm_rope_concat"
_NO_NORM, _RMS, _RMS_WITH_WEIGHT = 0, 3, 4  # norm types
_INTERLEAVED, _HALVES = 1, 2  # rope types
_ADDED_FIRST = 1  # a concat order


class _Call(NamedTuple):
    """The arguments of `fused.norm_rope_qkv`."""

    queries: Sequence[Tensor]
    keys: Sequence[Tensor]
    values: Sequence[Tensor]
    query_weights: Sequence[Any]
    key_weights: Sequence[Any]
    cosines: Sequence[Any]
    sines: Sequence[Any]
    eps: float
    interleaved: bool
    axis: int

    def tokens_first(self, x: Tensor) -> Tensor:
        x = with_rank(x, 4)
        return x if self.axis == -3 else x.transpose(1, 2)


@torch.library.custom_op("rewriter::npu_norm_rope_concat", mutates_args=())
def _vendor_call(
    queries: Sequence[Tensor],
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    query_weights: Sequence[Tensor | None],
    key_weights: Sequence[Tensor | None],
    cos: Tensor,
    sin: Tensor,
    eps: float,
    interleaved: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """mindiesd's operator, which has no meta kernel. Its main stream is our last, and its added one our first."""

    def main_and_added(streams: Sequence[Any]) -> tuple[Any, Any]:
        return streams[-1], streams[0] if len(streams) > 1 else None

    streams = [x for stream in zip(*map(main_and_added, (queries, keys, values)), strict=True) for x in stream]
    pairs = list(zip(*map(main_and_added, (query_weights, key_weights)), strict=True))
    weights_and_biases = [x for pair in pairs for weight in pair for x in (weight, None)]
    norm, added_norm = (_RMS if weight is None else _RMS_WITH_WEIGHT for weight, _ in pairs)
    norms = norm, added_norm if len(queries) > 1 else _NO_NORM
    rope = _INTERLEAVED if interleaved else _HALVES
    operator = torch.ops.mindiesd.norm_rope_concat
    return operator(*streams, *weights_and_biases, sin, cos, *norms, rope, _ADDED_FIRST, eps)[:3]


@_vendor_call.register_fake
def _(queries: Sequence[Tensor], *args: Any) -> tuple[Tensor, ...]:
    batch, _, heads, size = queries[0].shape
    return tuple(queries[0].new_empty(batch, heads, sum(x.size(1) for x in queries), size) for _ in range(3))


def _check(chip: Chip, **args: Any) -> None:
    call = _Call(**args)
    chip.require_operator(NAME)
    weights, tables = [*call.query_weights, *call.key_weights], [*call.cosines, *call.sines]
    chip.require_floats(*call.queries, *call.keys, *call.values, *weights, *tables)
    require(len(call.queries) <= 2, "it joins up to two streams")
    first, most = call.queries[0], chip.limits.norm_rope_head_size
    require(first.size(-1) <= most, f"it takes head sizes up to {most}")
    for query, *others in zip(call.queries, call.keys, call.values, strict=True):
        require(all(same_shape(x.shape, query.shape) for x in others), "queries, keys and values differ in shape")
    operands = [x for x in (*call.keys, *call.values, *weights) if x is not None]
    require(all(x.dtype == first.dtype for x in operands), "it takes one dtype for streams and weights")
    require(all(x is None or same_shape(x.shape, first.shape[-1:]) for x in weights), "a weight is not one row")
    pairs = zip(call.query_weights, call.key_weights, strict=True)
    require(all((q is None) == (k is None) for q, k in pairs), "only one of the queries and keys has a weight")
    require(all(table is not None for table in tables), "one of the streams is not rotated")
    shapes = [call.tokens_first(table).shape for table in tables]
    require(
        all(same_size(s[0], 1) and same_size(s[2], 1) for s in shapes),
        "it needs all samples and heads to share their tables",
    )


def _run(**args: Any) -> list[Tensor]:
    call = _Call(**args)

    def joined(tables: Sequence[Tensor]) -> Tensor:
        # Rounding the tables costs about as much accuracy as the rounding after the norm, which this call saves.
        shapes = [(x.size(call.axis), x.size(-1)) for x in call.queries]
        rows = [call.tokens_first(table)[0, :, 0].expand(shape) for table, shape in zip(tables, shapes, strict=True)]
        table = torch.cat(rows) if len(rows) > 1 else rows[0]
        return hoisted(table.to(call.queries[0].dtype).contiguous())

    streams = [[call.tokens_first(x).contiguous() for x in each] for each in (call.queries, call.keys, call.values)]
    weights = [[None if x is None else x.contiguous() for x in each] for each in (call.query_weights, call.key_weights)]
    results = _vendor_call(*streams, *weights, joined(call.cosines), joined(call.sines), call.eps, call.interleaved)
    return [x.transpose(1, 2) if call.axis == -3 else x for x in results]


def kernels(chip: Chip) -> list[Kernel]:
    return [Kernel(NAME, fused.norm_rope_qkv, _run, partial(_check, chip), chip.require_convertible)]
