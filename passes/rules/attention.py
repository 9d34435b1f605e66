"""SDPA, with the layout changes around it and the copies that share key heads among query heads."""

from torch import Tensor

from rewriter import ops
from rewriter.extend import Anything, Exact, Match, Pattern, Rule, aten, call, require, same_size

from ..patterns.heads import Shared, Swapped


def _sdpa(query: Pattern, key: Pattern, value: Pattern) -> Pattern:
    options = map(Anything, ("mask", "dropout", "causal", "scale", "enable_gqa"))
    return call(aten.scaled_dot_product_attention.default, query, key.named("all_keys"), value, *options)


def _tokens_first(x: Pattern) -> Pattern:
    return Shared(Swapped(Shared(x, axis=2)), axis=1)


query, key, val = Exact("query"), Exact("key"), Exact("value")


class Attention(Rule):
    op = ops.attention
    pattern = Swapped(_sdpa(Swapped(query), _tokens_first(key), _tokens_first(val))).named("tokens_first") | _sdpa(
        query, Shared(key, axis=1), Shared(val, axis=1)
    )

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
