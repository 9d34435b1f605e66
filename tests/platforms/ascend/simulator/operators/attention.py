"""The layouts and arithmetic that the attention operators share."""

import torch
from torch import Tensor

from .limits import require, require_dtype, require_float, require_shape

_AXIS_ORDERS = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3)}


def to_bnsd(query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str) -> list[Tensor]:
    """Check that the operands belong together, and view each as [batch, heads, length, head size]."""
    require_float(query)
    require(heads > 0, f"the head count must be positive, not {heads}")
    for name, operand in (("query", query), ("key", key), ("value", value)):
        require_dtype(name, operand, query.dtype)
        require(operand.dim() == len(layout), f"{name} has rank {operand.dim()}, which is not {layout}")
    operands = _split_heads(query, key, value, heads) if "H" in layout else [query, key, value]
    q, k, v = (operand.permute(_AXIS_ORDERS[layout]) for operand in operands)

    require(q.shape[1] == heads, f"the head count is given as {heads}, but the query has {q.shape[1]}")
    require(k.shape[1] > 0 and heads % k.shape[1] == 0, "query heads must be a multiple of key heads")
    require_shape("key (as BNSD)", k, (q.shape[0], *k.shape[1:3], q.shape[3]))
    require_shape("value (as BNSD)", v, (*k.shape[:3], v.shape[3]))
    require(v.shape[3] <= k.shape[3], "the value's head size must not exceed the key's")
    return [q, k, v]


def from_bnsd(x: Tensor, layout: str) -> Tensor:
    x = x.movedim((0, 1, 2, 3), _AXIS_ORDERS[layout])
    return x.flatten(2) if "H" in layout else x


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, dropped: Tensor | None) -> list[Tensor]:
    """Return the BNSD result, and each row's softmax maximum and sum. A wholly masked row gives zeros."""
    group = q.shape[1] // k.shape[1]
    k, v = (operand.float().repeat_interleave(group, dim=1) for operand in (k, v))
    scores = q.float() @ k.mT * scale
    if dropped is not None:
        scores = scores.masked_fill(dropped, -torch.inf)
    row_max = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).min)
    weights = torch.exp(scores - row_max)
    row_sum = weights.sum(-1, keepdim=True)
    # A row with any key left sums to at least 1, so the clamp touches only wholly masked rows.
    return [(weights @ v / row_sum.clamp(min=1)).to(q.dtype), row_max, row_sum]


def _split_heads(query: Tensor, key: Tensor, value: Tensor, heads: int) -> list[Tensor]:
    q = _split_width("query", query, heads)
    key_heads = key.shape[2] // q.shape[3]
    return [q, _split_width("key", key, key_heads), _split_width("value", value, key_heads)]


def _split_width(name: str, x: Tensor, heads: int) -> Tensor:
    width = x.shape[2]
    require(0 < heads <= width and width % heads == 0, f"{name}'s width {width} is not {heads} whole heads")
    return x.unflatten(2, (heads, -1))
