"""RoPE as x * cos + quarter_turn(x) * sin, on halves or on neighbours, and in either direction."""

from itertools import product

from torch import Tensor

from rewriter import ops
from rewriter.extend import Match, Operand, Rule, require

from ..patterns.channels import Channels, is_even_range, paired, slice_channels, specialize
from ..patterns.conditions import require_floating, require_per_channel

x = Operand("x")
straight, turned = Channels(x, "straight") * Operand("cos"), Channels(x, "turned") * Operand("sin")


def _quarter_turn(run: list[int], interleaved: bool) -> list[int]:
    half = len(run) // 2
    a, b = (run[0::2], run[1::2]) if interleaved else (run[:half], run[half:])
    return paired([-channel for channel in b], a, interleaved)


def _turn(m: Match) -> tuple[bool, int] | None:
    """Whether the pairs are neighbours, and the sign of the turn."""
    for interleaved, sign in product((True, False), (1, -1)):
        if m.turned.numbers == [sign * channel for channel in _quarter_turn(m.straight.numbers, interleaved)]:
            return interleaved, -sign if "minus" in m else sign
    return None


class TurnedRope(Rule):
    op = ops.rope
    pattern = straight + turned | (straight - turned).named("minus")

    def resembles(self, m: Match) -> bool:
        if m.straight == m.turned:
            return False
        run, moved = m.straight.numbers, [abs(channel) for channel in m.turned.numbers]
        return is_even_range(run) and m.straight.rank == m.turned.rank and moved != run and sorted(moved) == run

    def check(self, m: Match) -> None:
        specialize(m.straight, m.turned)
        require(_turn(m) is not None, "the second term does not turn each pair (a, b) into (-b, a) or (b, -a)")
        require_floating("the input", m.x)
        require_per_channel("the cosine table", m.cos, m.straight.value)
        require_per_channel("the sine table", m.sin, m.straight.value)

    def result(self, m: Match) -> Tensor:
        interleaved, sign = _turn(m) or (False, 1)
        head = slice_channels(m.x, m.straight.rank, m.straight.numbers)
        return ops.rope(head, m.cos, m.sin if sign > 0 else -m.sin, interleaved)
