"""Scaled dot-product attention."""

import math
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from rewriter.ops.op import Op
from rewriter.ops.samples import Draw, Sample


@Op
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    heads_first: bool,
) -> Tensor:
    """SDPA on `[batch, heads, tokens, size]`, or on `[batch, tokens, heads, size]` unless `heads_first`.

    Keys and values may have fewer heads. The mask is SDPA's in both layouts: true keeps, floats are added.
    """
    if not heads_first:
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    grouped = all(x.dim() > 2 for x in (query, key, value)) and any(x.size(-3) < query.size(-3) for x in (key, value))
    out = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=grouped)
    return out if heads_first else out.transpose(1, 2)


@attention.register_samples
def _(draw: Draw) -> Iterator[Sample]:
    query, key, value = (draw.by_head() for _ in range(3))
    padding = draw(draw.batch, 1, 1, draw.tokens) > -0.5
    yield Sample((query, key, value, None, None, False, False))
    yield Sample((query, key, value, padding, 0.1, False, False), "padded")
    yield Sample((query, key, value, padding & padding.mT, None, False, False), "empty rows")
    yield Sample((query, key, value, None, None, True, False), "causal")
    yield Sample((query, *(x[:, :, :1].contiguous() for x in (key, value)), None, None, False, False), "grouped")


@attention.register_flops
def _(query: Tensor, key: Tensor, value: Tensor, heads_first: bool, **_: Any) -> int:
    return 2 * math.prod(query.shape[:-1]) * key.size(-2 if heads_first else 1) * (key.size(-1) + value.size(-1))
