"""Written attention whose products have batch and heads folded into one axis, as in BART and BLOOM."""

from typing import Any

from torch import Tensor

from rewriter.extend import (
    Anything,
    Exact,
    Match,
    Through,
    aten,
    call,
    is_cast,
    is_reshape,
    is_tensor,
    same_shape,
    same_size,
    value,
)

from ..patterns.conditions import Where
from ..patterns.contractions import Contraction
from .attention_written import WrittenAttention, bias, scores, with_fill


def _keeps_matrices(term: Any) -> bool:
    return is_cast(term) or (is_reshape(term) and same_shape(value(term).shape[-2:], value(term.args[0]).shape[-2:]))


def _is_unfolded(term: Any) -> bool:
    return _keeps_matrices(term) and value(term).dim() == 4


folded = Where(lambda term: is_tensor(term) and value(term).dim() == 3, scores + bias | scores)
unfolded = Where(_is_unfolded, Through(_keeps_matrices, folded)).named("unfolded")
logits = unfolded + Exact("more_bias") | unfolded
masked = Through(_keeps_matrices, with_fill(logits) | logits)
weights = call(aten.softmax.int, masked, Anything("axis"), Anything("dtype")).named("weights")


def _with_heads(m: Match) -> Match:
    """The same match, as if it had been written with an axis for the heads."""
    values, heads = {name: getattr(m, name) for name in m}, m.unfolded.shape[:2]
    for name in ("query", "key", "all_keys", "value", "all_values", "bias"):
        if name in m and values[name].dim() == 3 and not (name == "bias" and same_size(m.bias.size(0), 1)):
            values[name] = values[name].unflatten(0, heads)
    return Match({**values, "axis": m.axis % m.weights.dim() - m.weights.dim()})


class FoldedAttention(WrittenAttention):
    pattern = Contraction(Through(_keeps_matrices, weights), Exact("value"), "second", leader="left")

    def resembles(self, m: Match) -> bool:
        count = m.unfolded.size(0) * m.unfolded.size(1)
        are_folded = all(x.dim() == 3 and same_size(x.size(0), count) for x in (m.query, m.key, m.value, m.out))
        return are_folded and not m.first.orders["left"] and not m.second.orders["left"]  # an einsum has orders

    def check(self, m: Match) -> None:
        super().check(_with_heads(m))

    def result(self, m: Match) -> Tensor:
        return super().result(_with_heads(m)).flatten(0, 1)
