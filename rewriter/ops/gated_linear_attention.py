"""Gated linear attention as matmuls over chunks, with no call per token.

The usual chunked form divides by products of decays, or takes their logarithm, and fails at zero. This one
only multiplies: within a chunk, blocks of 1, 2, 4, ... tokens are merged in pairs, and at each merge the
later block attends to the earlier one.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rewriter.ops.numerics import autocast_dtype, precise
from rewriter.ops.op import Op
from rewriter.ops.samples import Draw, Sample

_MERGES = 6
_CHUNK = 2**_MERGES


@Op
def gated_linear_attention(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, state: Tensor | None = None, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """For each token t: `S = decay[t][:, None] * S + outer(key[t], value[t])` and `out[t] = scale * query[t] @ S`.

    Query, key and decay are `[..., tokens, K]`, value is `[..., tokens, V]`, and the state S is `[..., K, V]`,
    zero unless given. `decay` is the factor itself, not its logarithm. Returns the outputs and the final state.
    """
    if not (query.dim() > 1 and query.shape == key.shape == decay.shape and query.shape[:-1] == value.shape[:-1]):
        raise ValueError("query, key and decay must have one shape, and value may differ in the last axis only")
    # Autocast would round the state in the scan's matmuls.
    with torch.autocast(query.device.type, enabled=False) if autocast_dtype(query.device) else nullcontext():
        out, final = _chunked_scan(precise(query), precise(key), precise(value), precise(decay), state)
    return (out * scale).to(value.dtype), final.to(value.dtype if state is None else state.dtype)


@gated_linear_attention.register_samples
def _(draw: Draw) -> Iterator[Sample]:
    query, key, value, decay = (draw.by_head().transpose(1, 2) for _ in range(4))
    yield Sample((query, key, value, decay.sigmoid(), None, 1.0))


@gated_linear_attention.register_flops
def _(key: Tensor, value: Tensor, **_: Any) -> int:
    return 5 * key.numel() * value.size(-1)


def _chunked_scan(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    leading, tokens = query.shape[:-2], query.size(-2)
    # Plain numbers and one leading axis: with symbolic sizes, tracing this takes ten times as long.
    chunks = int((tokens + _CHUNK - 1) // _CHUNK)

    def padded(x: Tensor, fill: float = 0.0) -> Tensor:
        flat = x.reshape(math.prod(leading), tokens, 1, int(x.size(-1)))
        return F.pad(flat, (0, 0, 0, 0, 0, chunks * _CHUNK - tokens), value=fill)

    # The extra tokens neither decay the state nor add to it.
    query, key, value, decay = padded(query), padded(key), padded(value), padded(decay, 1.0)

    # All are [sequences, blocks, tokens in a block, channels]. A query is decayed from its block's start,
    # a key to its block's end, and `decay` is that of the whole block.
    out = (query * key).sum(-1, keepdim=True) * value
    query = query * decay
    for _ in range(_MERGES):
        (q0, q1), (k0, k1), (v0, _), (d0, d1), (out0, out1) = map(_neighbours, (query, key, value, decay, out))
        out = torch.cat([out0, out1 + q1 @ k0.mT @ v0], -2)
        query, key, decay = torch.cat([q0, q1 * d0], -2), torch.cat([k0 * d1, k1], -2), d0 * d1
        value = value.unflatten(-3, (-1, 2)).flatten(-3, -2)

    updates = key.mT @ value
    shape = (*leading, *updates.shape[-2:])
    first = updates.new_zeros(shape) if state is None else state.to(updates.dtype).expand(shape)
    states = [first.reshape(updates.size(0), *updates.shape[-2:])]
    for update, factor in zip(updates.unbind(-3), decay.mT.unbind(-3), strict=True):
        states.append(torch.addcmul(update, factor, states[-1]))
    out = out + query @ torch.stack(states, -3)[..., :-1, :, :]
    return out.flatten(1, 2)[:, :tokens].reshape(*leading, tokens, out.size(-1)), states[-1].reshape(shape)


def _neighbours(blocks: Tensor) -> tuple[Tensor, ...]:
    return blocks.unflatten(-3, (-1, 2)).unbind(-3)
