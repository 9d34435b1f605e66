"""Ops as ONNX's standard operators. Each function is traced, and what it does around the one node is ordinary ATen."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rewriter import ops
from rewriter.errors import RewriteError
from rewriter.ir.nodes import arguments, aten, value
from rewriter.onnx.tables import Tables
from rewriter.ops.op import Op

OPSET, IR_VERSION = 23, 11  # the first with RMSNormalization, RotaryEmbedding and Attention, and the format it needs
_FLOAT, _DOUBLE = 1, 11  # among ONNX's dtypes
SDPA = aten.scaled_dot_product_attention.default


def standard_form(node: Node, tables: Tables) -> Callable[..., Tensor] | None:
    """A function of the node's arguments, if a standard operator means the same as the node."""
    op, given = Op.of(node), arguments(node)
    if node.target == SDPA:
        return _sdpa
    if op is ops.attention:
        return _attention
    if op not in (ops.rms_norm, ops.rope) or not all(map(_is_single_or_half, value(node.all_input_nodes))):
        return None
    x = value(given["x"])
    if x.dim() == 0 or x.numel() == 0 or value(node).shape != x.shape:
        return None
    if op is ops.rms_norm:
        return _rms_norm if given["weight"] is None or value(given["weight"]).shape == x.shape[-1:] else None
    # RotaryEmbedding has one angle for each pair of channels, where the op has one for each channel.
    for table in (given["cos"], given["sin"]):
        if value(table).shape[-1:] != x.shape[-1:]:
            return None
        if not torch.equal(*_split_pairs(tables.value_numbers(table), given["interleaved"])):
            return None
    return _rope


def _is_single_or_half(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in (torch.float32, torch.float16, torch.bfloat16)


def _node(kind: str, inputs: Sequence[Tensor], shape: Sequence[int], **attributes: Any) -> Tensor:
    out = torch.onnx.ops.symbolic(kind, inputs, attributes, dtype=inputs[0].dtype, shape=shape, version=OPSET)
    return out.to(inputs[0].device)


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    weight = x.new_ones(x.size(-1)) if weight is None else weight
    dtype = torch.promote_types(x.dtype, weight.dtype)
    return _node("RMSNormalization", [x.to(dtype), weight.to(dtype)], x.shape, axis=-1, epsilon=float(eps)).to(x.dtype)


def _split_pairs(table: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    half = table.size(-1) // 2
    return (table[..., ::2], table[..., 1::2]) if interleaved else (table[..., :half], table[..., half:])


def _rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The operator takes `[batch, heads, tokens, size]` or `[batch, tokens, heads * size]`. Heads share the tables."""

    def is_shared(axis: int) -> bool:
        return x.dim() == 4 and all(table.dim() < -axis or table.size(axis) == 1 for table in (cos, sin))

    table_shape: tuple[int, ...]
    if is_shared(-3):
        rows, table_shape, attributes = x, (x.size(0), 1, x.size(2)), {}
    elif is_shared(-2):
        rows, table_shape, attributes = x.flatten(2), (*x.shape[:2], 1), {"num_heads": int(x.size(2))}
    else:
        rows, table_shape, attributes = x.reshape(1, -1, x.size(-1)), tuple(x.shape[:-1]), {"num_heads": 1}
    halves = [
        _split_pairs(table, interleaved)[0].float().expand(*table_shape, -1).reshape(rows.size(0), rows.size(-2), -1)
        for table in (cos, sin)
    ]
    turned = _node("RotaryEmbedding", [rows.float(), *halves], rows.shape, interleaved=int(interleaved), **attributes)
    return turned.reshape(x.shape).to(x.dtype)


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    """SDPA that no rule has rewritten. torch.onnx's own translation gets some masks and ranks wrong."""
    if dropout:
        raise RewriteError("ONNX's Attention has no dropout; call model.eval() before exporting")
    return _attention(query, key, value, mask, scale, causal, True)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, causal: bool, heads_first: bool
) -> Tensor:
    is_regular = all(x.dim() == 4 and x.size(0) == query.size(0) for x in (query, key, value))
    axis = 1 if heads_first else 2
    if is_regular and query.size(axis) >= key.size(axis) == value.size(axis):
        return _regular_attention(query, key, value, mask, scale, causal, heads_first)
    if not heads_first:
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        return _attention(query, key, value, mask, scale, causal, True).transpose(1, 2)

    rank = max(x.dim() for x in (query, key, value))
    query, key, value = (x[(None,) * (max(rank, 4) - x.dim())] for x in (query, key, value))
    batch = torch.broadcast_shapes(*(x.shape[:-3] for x in (query, key, value)))
    heads = max(x.size(-3) for x in (query, key, value))
    query, key, value = (
        x.repeat_interleave(heads // x.size(-3), -3).expand(*batch, -1, -1, -1).flatten(0, -4)
        for x in (query, key, value)
    )
    if mask is not None:
        mask = mask[(None,) * (query.dim() - mask.dim())].expand(*batch, -1, -1, -1).flatten(0, -4)
    out = _regular_attention(query, key, value, mask, scale, causal, True)
    return out.reshape((*batch, *out.shape[1:])[-rank:])


def _regular_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, causal: bool, heads_first: bool
) -> Tensor:
    """Attention on four axes, with one batch size, and as many key heads as value heads."""
    queries, keys = (x.size(2 if heads_first else 1) for x in (query, key))
    if scale is not None and scale <= 0:  # the operator takes the scale's square root
        query, scale = query * scale, 1.0
    # Runtimes disagree on where the triangle starts, if it is no square or comes with a mask.
    if causal and (mask is not None or not statically_known_true(queries == keys)):
        triangle, causal = query.new_ones(queries, keys, dtype=torch.bool).tril(), False
        hidden = False if mask is None or mask.dtype == torch.bool else -math.inf
        mask = triangle if mask is None else mask.masked_fill(~triangle, hidden)

    shape, mask = (*query.shape[:-1], value.size(-1)), None if mask is None else mask[(None,) * (4 - mask.dim())]
    is_folded = mask is not None and _is_padding(mask, query)
    if mask is not None and is_folded:
        scale = int(query.size(-1)) ** -0.5 if scale is None else scale
        query, key = _fold_padding(mask, query, key, scale, heads_first)
    attributes: dict[str, Any] = {"is_causal": int(causal)} | ({} if scale is None else {"scale": float(scale)})
    attributes["softmax_precision"] = _DOUBLE if query.dtype == torch.float64 else _FLOAT
    inputs = [query, key, value]
    if not heads_first:
        inputs = [x.flatten(2) for x in inputs]
        attributes |= {"q_num_heads": int(query.size(2)), "kv_num_heads": int(key.size(2))}
    if mask is not None and not is_folded:
        if mask.is_floating_point():  # onnxruntime takes the lowest finite number for minus infinity
            limits, mask = torch.finfo(query.dtype), mask.to(query.dtype)
            mask = mask.masked_fill(mask == limits.min, limits.min * (1 - limits.eps))
        inputs.append(mask.expand(-1, -1, queries, keys))  # onnxruntime broadcasts only batch and heads
    out = _node("Attention", inputs, shape if heads_first else (*shape[:2], shape[2] * shape[3]), **attributes)
    out = out.reshape(shape)
    if mask is None:
        return out
    # PyTorch gives zeros to a query that may see no key. Runtimes give zeros, NaN or a mean.
    sees_a_key = (mask if mask.dtype == torch.bool else mask != -math.inf).any(-1, keepdim=True)
    return torch.where(sees_a_key if heads_first else sees_a_key.transpose(1, 2), out, 0.0)


def _is_padding(mask: Tensor, query: Tensor) -> bool:
    is_by_key = all(statically_known_true(size == 1) for size in mask.shape[1:3])
    return is_by_key and (mask.dtype == torch.bool or query.dtype == torch.float32)


def _fold_padding(mask: Tensor, query: Tensor, key: Tensor, scale: float, heads_first: bool) -> tuple[Tensor, Tensor]:
    """onnxruntime takes a mask only with a row for each query. So padding becomes a term of the product instead."""
    hidden = -math.inf if key.dtype == torch.float16 else -1e33
    if mask.dtype == torch.bool:
        term = torch.zeros_like(mask, dtype=key.dtype).masked_fill(~mask, hidden)
    else:
        term = (mask.to(key.dtype).clamp(min=-1e30) / scale).masked_fill(mask == -math.inf, hidden)
    term = term.transpose(2, 3) if heads_first else term.transpose(1, 3)
    # Eight channels, since GPU kernels want a multiple of that.
    further = F.pad(term.expand(*key.shape[:-1], 1), (0, 7))
    return F.pad(query, (0, 8), value=1.0), torch.cat([key, further], -1)
