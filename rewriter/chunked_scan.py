"""Gated linear attention as matmuls over chunks, with no call per token.

The usual chunked form divides by products of decays, or takes their logarithm, and fails at zero. This one
only multiplies: within a chunk, blocks of 1, 2, 4, ... tokens are merged in pairs, and at each merge the
later block attends to the earlier one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_MERGES = 6
_CHUNK = 2**_MERGES


def chunked_scan(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    tokens = query.size(-2)
    padding = (0, 0, 0, -tokens % _CHUNK)  # tokens that neither decay the state nor add to it
    query, key, value = (F.pad(x, padding).unsqueeze(-2) for x in (query, key, value))
    decay = F.pad(decay, padding, value=1.0).unsqueeze(-2)

    # All are [..., blocks, tokens in a block, channels]. A query is decayed from its block's start,
    # a key to its block's end, and `decay` is that of the whole block.
    out = (query * key).sum(-1, keepdim=True) * value
    query = query * decay
    for _ in range(_MERGES):
        (q0, q1), (k0, k1), (v0, _), (d0, d1), (out0, out1) = map(_neighbours, (query, key, value, decay, out))
        out = torch.cat([out0, out1 + q1 @ k0.mT @ v0], -2)
        query, key, decay = torch.cat([q0, q1 * d0], -2), torch.cat([k0 * d1, k1], -2), d0 * d1
        value = value.unflatten(-3, (-1, 2)).flatten(-3, -2)

    updates = key.mT @ value
    shape = (*updates.shape[:-3], *updates.shape[-2:])
    states = [updates.new_zeros(shape) if state is None else state.to(updates.dtype).expand(shape)]
    for update, factor in zip(updates.unbind(-3), decay.mT.unbind(-3), strict=True):
        states.append(torch.addcmul(update, factor, states[-1]))
    out = out + query @ torch.stack(states, -3)[..., :-1, :, :]
    return out.flatten(-3, -2)[..., :tokens, :], states[-1]


def _neighbours(blocks: Tensor) -> tuple[Tensor, ...]:
    return blocks.unflatten(-3, (-1, 2)).unbind(-3)
