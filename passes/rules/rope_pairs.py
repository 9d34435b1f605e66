"""RoPE as two products for each half of a pair: (a * cos - b * sin, b * cos + a * sin), joined; or backwards."""

import torch
from torch import Tensor

from rewriter import ops
from rewriter.extend import (
    Anything,
    Exact,
    Match,
    Operand,
    Pattern,
    Rule,
    as_pattern,
    aten,
    call,
    require,
    reshaped,
    same_shape,
)

from ..patterns.channels import Channels, Joined, is_even_range, paired, per_channel, slice_channels, specialize
from ..patterns.conditions import require_floating, require_per_channel

x, cos, sin = Operand("x"), Operand("cos"), Operand("sin")
a, b = Channels(x, "a"), Channels(x, "b")
cos_b, sin_b = Operand("cos_b"), Operand("sin_b")
forwards = [
    (a * cos - b * sin).named("first"),
    (b * cos + a * sin | b * cos_b + a * sin_b).named("second"),
]
backwards = [
    (a * cos + b * sin).named("first").named("backwards"),
    (b * cos - a * sin | b * cos_b - a * sin_b).named("second"),
]
parts = as_pattern(list(map(reshaped, forwards))) | list(map(reshaped, backwards))
join = call(aten.cat.default, parts, Anything("axis")) | call(aten.stack.default, parts, Anything("axis"))


def _interleaved(m: Match) -> bool:
    return is_even_range(paired(m.a.numbers, m.b.numbers, True))


class PairsRope(Rule):
    op = ops.rope
    pattern: Pattern = Joined(reshaped(join), ["first", "second"], "joined")

    def resembles(self, m: Match) -> bool:
        return bool(m.joined.numbers) and m.a.rank == m.b.rank and len(m.a.numbers) == len(m.b.numbers) > 0

    def check(self, m: Match) -> None:
        specialize(m.a, m.b, m.joined)
        count, interleaved = len(m.a.numbers), _interleaved(m)
        channels = paired(m.a.numbers, m.b.numbers, interleaved)
        require(is_even_range(channels), "the pairs are neither halves nor neighbours")
        outputs = list(range(1, 2 * count + 1))
        in_place = paired(outputs[:count], outputs[count:], interleaved)
        require(m.joined.numbers == in_place, "the pairs are not put back where they were taken from")
        _check_tables(m)

    def result(self, m: Match) -> Tensor:
        return m.joined.shaped(_rope(m, _interleaved(m)))


class PartialPairsRope(PairsRope):
    """RoPE of the first channels, in one `cat` with those that are not rotated."""

    pattern = call(
        aten.cat.default, as_pattern([*forwards, Exact("rest")]) | [*backwards, Exact("rest")], Anything("axis")
    )

    def resembles(self, m: Match) -> bool:
        is_halves = is_even_range(m.a.numbers + m.b.numbers) and len(m.a.numbers) == len(m.b.numbers)
        return is_halves and m.axis % m.out.dim() == m.a.rank == m.b.rank == m.out.dim() - 1

    def check(self, m: Match) -> None:
        specialize(m.a, m.b, m.joined)
        _check_tables(m)

    def result(self, m: Match) -> Tensor:
        return torch.cat([_rope(m, interleaved=False).to(m.out.dtype), m.rest], -1)


def _check_tables(m: Match) -> None:
    require_floating("the input", m.x)
    require_per_channel("the cosine table", m.cos, m.a.value)
    require_per_channel("the sine table", m.sin, m.a.value)
    for first, second in ((m.cos, m.cos_b), (m.sin, m.sin_b)):
        require(second is None or same_shape(first.shape, second.shape), "the tables of the two halves differ in shape")


def _rope(m: Match, interleaved: bool) -> Tensor:
    head = slice_channels(m.x, m.a.rank, paired(m.a.numbers, m.b.numbers, interleaved))
    cos, sin = per_channel(m.cos, interleaved, m.cos_b), per_channel(m.sin, interleaved, m.sin_b)
    return ops.rope(head, cos, -sin if "backwards" in m else sin, interleaved)
