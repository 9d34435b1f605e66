"""SDPA, with the layout changes around it and the copies that share key heads among query heads."""

from torch import Tensor

from rewriter import ops
from rewriter.extend import Anything, Exact, Match, Pattern, Rule, aten, call, require, same_size

from ..patterns.heads import RepeatedHeads, Transposed


def _sdpa(query: Pattern, key: Pattern, value: Pattern) -> Pattern:
    options = map(Anything, ("mask", "dropout", "causal", "scale", "enable_gqa"))
    return call(aten.scaled_dot_product_attention.default, query, key.named("all_keys"), value, *options)


def _swapped(x: Pattern) -> Pattern:
    """`x` with its heads and tokens exchanged."""
    return Transposed(x, (1, 2), rank=4)


def _tokens_first(x: Pattern) -> Pattern:
    return RepeatedHeads(_swapped(RepeatedHeads(x, axis=2)), axis=1)


query, key, val = Exact("query"), Exact("key"), Exact("value")
tokens_first = _swapped(_sdpa(_swapped(query), _tokens_first(key), _tokens_first(val)))
heads_first = _sdpa(query, RepeatedHeads(key, axis=1), RepeatedHeads(val, axis=1))


class Attention(Rule):
    op = ops.attention
    pattern = tokens_first.named("tokens_first") | heads_first

    def check(self, m: Match) -> None:
        require(m.dropout == 0, f"it has a dropout of {m.dropout}, which is random")
        axis = -3 if m.tokens_first is None else -2
        if min(m.query.dim(), m.key.dim(), m.value.dim()) > 2:
            heads, key_heads, value_heads = (x.size(axis) for x in (m.query, m.key, m.value))
            require(same_size(key_heads, value_heads), "keys and values have different numbers of heads")
            require(m.all_keys.size(-3) <= heads, "one query head is broadcast over several key heads")

    def result(self, m: Match) -> Tensor:
        scale = None if m.scale is None else float(m.scale)
        return ops.attention(m.query, m.key, m.value, m.mask, scale, m.causal, m.tokens_first is None)
