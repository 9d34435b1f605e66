"""Attention written out: softmax(q kᵀ * scale + bias, masked) v, by matmul or einsum."""

import math
from functools import reduce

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
    same_size,
)
from rewriter.ir.nodes import with_rank
from rewriter.ops.numerics import autocast_dtype

from ..patterns.contractions import Contraction, scaled
from ..patterns.heads import RepeatedHeads, Transposed

_FACTORS = ("on_query", "on_key", "on_key_late", "on_scores", "on_scores_again", "on_logits")
query, key = scaled(Exact("query"), "on_query"), scaled(RepeatedHeads(Exact("key"), axis=1).named("all_keys"), "on_key")
keys = scaled(Transposed(key).named("transposed"), "on_key_late") | scaled(Exact("key"), "on_key")
product = Contraction(query, keys, "first", leader="result")
bias = Exact("bias") | Exact("bias") * Number("on_bias")  # a product that the graph holds stays as the model made it
scores = scaled(scaled(product, "on_scores"), "on_scores_again")
logits = scaled(scores + bias + Exact("more_bias") | scores + bias, "on_logits") | scores


def with_fill(x: Pattern) -> Pattern:
    x, drop, keep, fill = x.named("unmasked"), Exact("drop"), Exact("keep"), Number("fill")
    once = call(aten.masked_fill.Scalar, x, Exact("more_drop"), fill)
    filled = call(aten.masked_fill.Scalar, once | x, drop, fill) | call(aten.masked_fill.Tensor, x, drop, fill)
    kept = call(aten.where.ScalarOther, keep, x, fill) | call(aten.where.self, keep, x, fill)
    return filled | kept | call(aten.where.ScalarSelf, drop, fill, x) | call(aten.where.self, drop, fill, x)


masked = scaled(with_fill(logits), "after_mask") | with_fill(logits) + Exact("late_bias") | logits
top = call(aten.amax.default, Exact("logits"), [-1], True) | call(aten.max.dim, Exact("logits"), -1, True)[0]
shifted = masked.named("logits") - Through(lambda term: getattr(term, "target", None) == aten.detach.default, top)
weights = call(aten.softmax.int, shifted | masked, Anything("axis"), Anything("dtype"))


def _scale(m: Match, names: tuple[str, ...]) -> float:
    return math.prod(float(getattr(m, name)) for name in names if name in m)


def _operands(m: Match) -> list[Tensor]:
    """The query, key and value, each as `[..., tokens, size]`."""
    query = m.first.ordered("left", m.query)
    key = m.first.ordered("right", m.key.mT if "transposed" in m else m.key).mT
    return [query, key, m.second.ordered("right", m.value)]


class WrittenAttention(Rule):
    op = ops.attention
    pattern = Contraction(weights, RepeatedHeads(Exact("value"), axis=1).named("all_values"), "second", leader="left")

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
        biases = [x for x in (m.bias, m.more_bias, m.late_bias) if x is not None]
        if rounded := autocast_dtype(m.query.device):
            require(all(x.dtype == rounded for x in biases), "under autocast, SDPA would round the bias")
            is_added = "fill" in m and (bool(biases) or not _is_lowest(m))
            require(not (is_added and torch.finfo(rounded).min > m.fill > -math.inf), "autocast cannot hold the fill")
        if "fill" in m:
            require("late_bias" not in m or math.isinf(m.fill), "a bias is added to masked scores that are finite")
            require(m.fill < 0 < _scale(m, ("after_mask",)), f"masked scores are set to {m.fill}, and are not removed")

    def result(self, m: Match) -> Tensor:
        dtype = reduce(torch.promote_types, (x.dtype for x in (m.query, m.key, m.value)))
        query, key, value = (x.to(dtype) for x in _operands(m))
        mask, is_nan_row = _bias(m, dtype), None
        if "fill" in m:
            keep = m.keep if "keep" in m else ~m.drop
            keep = keep if "more_drop" not in m else keep & ~m.more_drop
            keep = with_rank(keep, query.dim())
            key, is_nan_row, is_zeroed = _without_masked_nans(query, key, keep)
            query, mask = _with_fill(m, query, keep, mask, is_zeroed)
        mask = None if mask is None else with_rank(mask, query.dim())
        out = ops.attention(query, key, value, mask, _scale(m, (*_FACTORS, "after_mask")), False, True)
        if mask is not None and (any(name in m for name in ("bias", "more_bias", "late_bias")) or math.isinf(_fill(m))):
            is_empty = ~(mask if mask.dtype == torch.bool else mask != -math.inf).any(-1, keepdim=True)
            is_nan_row = is_empty if is_nan_row is None else is_nan_row | is_empty  # SDPA would give zeros
        return m.second.result(out if is_nan_row is None else out.masked_fill(is_nan_row, math.nan))


def _fill(m: Match) -> float:
    """The value of masked scores as the softmax gets it. A factor after the mask may make it overflow."""
    fill = m.fill * _scale(m, ("after_mask",))
    return -math.inf if fill < torch.finfo(m.unmasked.dtype).min else fill


def _is_lowest(m: Match) -> bool:
    """Whether no score can lie below the fill without overflowing."""
    dtype = torch.bfloat16 if m.unmasked.dtype == torch.float32 else m.unmasked.dtype  # their ranges are one
    return m.fill <= torch.finfo(dtype).min


def _without_masked_nans(query: Tensor, key: Tensor, keep: Tensor) -> tuple[Tensor, Tensor | None, bool]:
    """Finite keys; the queries that keep a key with a NaN, if any can; and whether every masked score is now zero.

    A fill replaces a score that is NaN or infinite, where SDPA's mask is added to it and leaves NaN. So keys that no
    query keeps become zero, and the others finite.
    """
    is_kept = (keep if same_size(keep.size(-2), 1) else keep.any(-2, keepdim=True)).mT
    if broadcasts_to(is_kept, key):
        key = key.masked_fill(~is_kept, 0)
        if same_size(keep.size(-2), 1):
            return key, None, True
    counts = key.isnan().any(-1, keepdim=True).to(key.dtype)
    if key.dim() > 2 and not broadcasts_to(key[..., :1, :1], query[..., :1, :1]):  # heads that are shared
        counts = counts.repeat_interleave(query.size(-3) // key.size(-3), -3)
    kept = keep.expand(*keep.shape[:-1], key.size(-2)).to(key.dtype)
    huge = min(torch.finfo(key.dtype).max, 1e25)  # its products must not overflow
    return key.nan_to_num(0).clamp(-huge, huge), torch.einsum("...qk,...kn->...qn", kept, counts) > 0, False


def _with_fill(m: Match, query: Tensor, keep: Tensor, bias: Tensor | None, is_zeroed: bool) -> tuple[Tensor, Tensor]:
    """The query and mask for a fill. SDPA adds a finite one, which is exact if the score is zero or rounded away."""
    if math.isinf(fill := _fill(m)):
        return query, keep if bias is None else torch.where(keep, bias, fill)
    if bias is None and _is_lowest(m):  # it shows only in a row with no real keys
        is_empty = ~keep.any(-1, keepdim=True)
        return query.masked_fill(is_empty, 0), keep | is_empty
    reason = f"masked scores are set to {m.fill}, which kept ones could lie below; -inf would match"
    require(is_zeroed or (_is_lowest(m) and m.unmasked.dtype != torch.float16), reason)
    if bias is None:
        bias = torch.zeros_like(keep, dtype=query.dtype)
    is_held = m.unmasked.dtype == bias.dtype and fill >= torch.finfo(bias.dtype).min
    bias = torch.where(keep, bias if is_held else bias.to(torch.promote_types(bias.dtype, torch.float32)), fill)
    is_empty = ~keep.any(-1, keepdim=True) if is_zeroed else (bias <= fill / 2).all(-1, keepdim=True)
    return query.masked_fill(is_empty, 0), bias


def _bias(m: Match, dtype: torch.dtype) -> Tensor | None:
    """The sum of the biases, each times the factors that came after it, since SDPA adds it last."""
    factor = _scale(m, ("on_logits", "after_mask"))
    factors = [(m.bias, factor * _scale(m, ("on_bias",))), (m.more_bias, factor), (m.late_bias, 1)]
    given = [(x, factor) for x, factor in factors if x is not None]
    if len(given) == 1 and given[0][0].dtype == dtype and given[0][1] == 1:
        return given[0][0]
    wide = torch.promote_types(dtype, torch.float32)
    terms = [x.to(wide) if factor == 1 else x.to(wide) * factor for x, factor in given]
    return sum(terms[1:], terms[0]) if terms else None
