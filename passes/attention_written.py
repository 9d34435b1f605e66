"""Attention written out: softmax(q kᵀ * scale + bias, masked) v, by matmul or einsum."""

import math

import torch
from torch import Tensor

from rewriter import ops
from rewriter.extend import (
    Anything,
    Exact,
    Match,
    Number,
    Pattern,
    Rule,
    Through,
    aten,
    broadcasts_to,
    call,
    require,
    same_shape,
)

from .contractions import Contraction, scaled
from .heads import Shared, Transposed

_FACTORS = ("on_query", "on_key", "on_key_late", "on_scores", "on_scores_again", "on_logits")
query, key = scaled(Exact("query"), "on_query"), scaled(Shared(Exact("key"), axis=1).named("all_keys"), "on_key")
keys = scaled(Transposed(key).named("transposed"), "on_key_late") | scaled(Exact("key"), "on_key")
product = Contraction(query, keys, "first", leader="result")
bias = scaled(Exact("bias"), "on_bias")
scores = scaled(scaled(product, "on_scores"), "on_scores_again")
logits = scaled(scores + bias + Exact("more_bias") | scores + bias, "on_logits") | scores


def _masked(x: Pattern) -> Pattern:
    drop, keep, fill = Exact("drop"), Exact("keep"), Number("fill")
    once = call(aten.masked_fill.Scalar, x, Exact("more_drop"), fill)
    filled = call(aten.masked_fill.Scalar, once | x, drop, fill) | call(aten.masked_fill.Tensor, x, drop, fill)
    kept = call(aten.where.ScalarOther, keep, x, fill) | call(aten.where.self, keep, x, fill)
    return filled | kept | call(aten.where.ScalarSelf, drop, fill, x) | call(aten.where.self, drop, fill, x)


masked = scaled(_masked(logits), "after_mask") | _masked(logits) + Exact("late_bias") | logits
top = call(aten.amax.default, Exact("logits"), [-1], True) | call(aten.max.dim, Exact("logits"), -1, True)[0]
shifted = masked.named("logits") - Through(lambda term: getattr(term, "target", None) == aten.detach.default, top)
weights = call(aten.softmax.int, shifted | masked, Anything("axis"), Anything("dtype"))


def _scale(m: Match, names: tuple[str, ...]) -> float:
    return math.prod(float(getattr(m, name)) for name in names if name in m)


def _operands(m: Match) -> list[Tensor]:
    """Each as `[..., tokens, size]`."""
    query, key = m.first.rows(m.query), m.first.columns(m.key.mT if "transposed" in m else m.key).mT
    return [query, key, m.second.columns(m.value)]


class WrittenAttention(Rule):
    op = ops.attention
    pattern = Contraction(weights, Shared(Exact("value"), axis=1).named("all_values"), "second", leader="left")

    def resembles(self, m: Match) -> bool:
        return m.first.is_in_order("result") and m.second.is_in_order("left")

    def check(self, m: Match) -> None:
        rank = m.query.dim()
        require(m.axis % rank == rank - 1, f"the softmax is over axis {m.axis % rank}, not the keys")
        require(m.dtype in (None, torch.float32, m.query.dtype), "the softmax is in another precision")
        require(m.query.is_floating_point(), "the scores are not real floating-point numbers")
        query, key, value = _operands(m)
        require(query.dim() == key.dim() == value.dim() == rank, "the operands have different ranks")
        require(key.dim() < 4 or broadcasts_to(key[..., 0, 0, 0], query[..., 0, 0, 0]), "the queries are broadcast")
        require(same_shape(key.shape[:-1], value.shape[:-1]), "keys and values have different numbers of heads")
        require(key.dim() < 3 or key.size(-3) <= query.size(-3), "the queries are broadcast")
        for given, wide, product in ((m.key, m.all_keys, m.first), (m.value, m.all_values, m.second)):
            is_shared = wide is not None and not same_shape(given.shape, wide.shape)
            require(not is_shared or product.is_in_order("right"), "an einsum moves the axis of shared heads")
        scores = query[..., :1].expand(*query.shape[:-1], key.size(-2))
        for mask in (m.bias, m.more_bias, m.late_bias, m.drop, m.more_drop, m.keep):
            require(mask is None or broadcasts_to(mask, scores), "a mask broadcasts the scores to a larger shape")
        if "fill" in m:
            require("late_bias" not in m or math.isinf(m.fill), "a bias is added to masked scores that are finite")
            is_huge = m.fill * _scale(m, ("after_mask",)) <= max(-1e7, torch.finfo(m.query.dtype).min)
            require(is_huge, f"masked scores are set to {m.fill}, which large scores could outweigh")

    def result(self, m: Match) -> Tensor:
        dtype = torch.promote_types(m.query.dtype, m.value.dtype)
        query, key, value = (x.to(dtype) for x in _operands(m))
        mask = _bias(m, dtype)
        if "fill" in m:
            query, mask = _with_fill(m, query, mask)
        mask = None if mask is None else mask[(None,) * (query.dim() - mask.dim())]
        scale = _scale(m, (*_FACTORS, "after_mask"))
        return m.second.result(ops.attention(query, key, value, mask, scale, False, True))


def _with_fill(m: Match, query: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """A finite fill replaces the score, where SDPA would add to it. That shows only in a row with no real keys."""
    keep, fill = m.keep if "keep" in m else ~m.drop, m.fill * _scale(m, ("after_mask",))
    keep = keep if "more_drop" not in m else keep & ~m.more_drop
    if math.isinf(fill):
        return query, keep if bias is None else torch.where(keep, bias, fill)
    if bias is None:
        has_keys = keep.any(-1, keepdim=True)
        return query * has_keys, keep | ~has_keys
    bias = torch.where(keep, bias, fill)
    return query * (bias > fill / 2).any(-1, keepdim=True), bias


def _bias(m: Match, dtype: torch.dtype) -> Tensor | None:
    """SDPA adds it last, so it takes on the factors that came after it."""
    factor = _scale(m, ("on_logits", "after_mask"))
    factors = [(m.bias, factor * _scale(m, ("on_bias",))), (m.more_bias, factor)]
    terms = [x if factor == 1 else x * factor for x, factor in factors if x is not None]
    terms += [m.late_bias] if "late_bias" in m else []
    if not terms:
        return None
    total = sum(terms[1:], terms[0])
    return total if total.dtype == dtype else total.to(torch.promote_types(dtype, torch.float32))
