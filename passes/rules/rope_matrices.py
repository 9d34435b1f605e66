"""RoPE as a 2x2 matrix for each pair of neighbours, as in FLUX's reference code."""

from torch import Tensor

from rewriter import ops
from rewriter.extend import Match, Operand, Rule, aten, call, require, reshaped, same_shape

from ..patterns.channels import Channels, Joined, is_even_range, paired, per_channel, slice_channels, specialize
from ..patterns.conditions import require_floating, require_per_channel

x = Operand("x")
by_columns = Operand("left") * Channels(x, "a", axes=2) + Operand("right") * Channels(x, "b", axes=2)
by_sum = call(aten.sum.dim_IntList, Operand("matrices") * Channels(x, "pairs", axes=3), [-1])


class MatrixRope(Rule):
    op = ops.rope
    pattern = Joined(reshaped((by_columns | by_sum).named("turned")), ["turned"], "joined", axes=2)

    def resembles(self, m: Match) -> bool:
        source, ends = (m.pairs, [1, 2]) if "pairs" in m else (m.a, [1])
        if not same_shape(source.value.shape[-len(ends) :], ends) or not same_shape(m.turned.shape[-1:], [2]):
            return False
        is_like = "pairs" in m or same_shape(m.a.value.shape, m.b.value.shape)
        return is_like and is_even_range(_channels(m)) and bool(m.joined.numbers)

    def check(self, m: Match) -> None:
        specialize(m.pairs, m.a, m.b, m.joined)
        source = m.pairs if "pairs" in m else m.a
        require_floating("the input", m.x)
        require(
            same_shape(m.turned.shape[:-1], source.value.shape[: source.rank + 1]), "the matrices enlarge the input"
        )
        require("pairs" not in m or same_shape(m.matrices.shape[-2:], [2, 2]), "the matrices are not 2 by 2")
        for column in _columns(m):
            require_per_channel("a column of the matrices", column, m.turned)
            require(same_shape(column.shape[-2:], m.turned.shape[-2:]), "there is not one matrix for each pair")

    def result(self, m: Match) -> Tensor:
        (m00, m10), (m01, m11) = (column.unbind(-1) for column in _columns(m))
        cos, sin = (per_channel(first, True, second) for first, second in ([m00, m11], [-m01, m10]))
        head = slice_channels(m.x, (m.pairs if "pairs" in m else m.a).rank, _channels(m))
        return m.joined.shaped(ops.rope(head, cos, sin, True))


def _channels(m: Match) -> list[int]:
    return m.pairs.numbers if "pairs" in m else paired(m.a.numbers, m.b.numbers, True)


def _columns(m: Match) -> tuple[Tensor, ...]:
    return m.matrices.unbind(-1) if "pairs" in m else (m.left, m.right)
