"""RoPE as a product of complex numbers, which becomes real arithmetic."""

import torch
from torch import Tensor

from rewriter import ops
from rewriter.extend import (
    Exact,
    Match,
    Operand,
    Rule,
    aten,
    broadcasts_to,
    call,
    require,
    reshaped,
    same_shape,
    same_size,
)

from ..patterns.channels import Channels, Joined, is_even_range, paired, per_channel, slice_channels, specialize

x = Operand("x")
viewed = call(aten.view_as_complex.default, Channels(x, "pairs", axes=2))
numbers = (viewed | call(aten.complex.default, Channels(x, "real"), Channels(x, "imaginary"))).named("numbers")
table = Exact("table")
conjugate = (call(aten.conj.default, table) | call(aten._conj.default, table)).named("conjugate")
turned = numbers * (conjugate | table)
parts = [call(aten.real.default, turned.named("turned")), call(aten.imag.default, Exact("turned"))]
product = (call(aten.view_as_real.default, turned) | call(aten.stack.default, parts, -1)).named("product")


def _channels(m: Match) -> list[int]:
    if "pairs" in m:
        return m.pairs.numbers
    are_alike = same_shape(m.real.value.shape, m.imaginary.value.shape)
    return paired(m.real.numbers, m.imaginary.numbers, True) if are_alike else []


class ComplexRope(Rule):
    op = ops.rope
    pattern = Joined(reshaped(product), ["product"], "joined", axes=2)

    def resembles(self, m: Match) -> bool:
        return m.table.is_complex() and is_even_range(_channels(m)) and bool(m.joined.numbers)

    def check(self, m: Match) -> None:
        specialize(m.pairs, m.real, m.imaginary, m.joined)
        require(broadcasts_to(m.table, m.numbers), "the table broadcasts the input to a larger shape")
        has_all_pairs = m.table.dim() > 0 and same_size(m.table.size(-1), m.numbers.size(-1))
        require(has_all_pairs, "the table does not run along the last axis")
        require(not m.table.is_conj(), "the table is a conjugated view")

    def result(self, m: Match) -> Tensor:
        pairs = torch.view_as_real(m.table)
        cos, sin = (per_channel(pairs.select(-1, part), True) for part in (0, 1))
        sin = sin if m.conjugate is None else -sin
        return m.joined.shaped(ops.rope(slice_channels(m.x, m.numbers.dim() - 1, _channels(m)), cos, sin, True))
