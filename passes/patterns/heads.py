"""Patterns for what models do to the axes of queries, keys and values."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from rewriter.extend import Found, Pattern, arguments, aten, is_reshape, is_tensor, same_shape, source_of, value
from rewriter.ir.nodes import axis_order


@dataclass
class Transposed(Pattern):
    """`pattern` with two of its axes exchanged. It must have `rank` axes, if that is given."""

    pattern: Pattern
    axes: tuple[int, int] = (-2, -1)
    rank: int | None = None

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        order, (a, b) = axis_order(term), self.axes
        if len(order) > 1 and self.rank in (None, len(order)):
            order[a], order[b] = order[b], order[a]
            if order == sorted(order):
                yield from self.pattern.match(term.args[0], found.cover([term]))


@dataclass
class RepeatedHeads(Pattern):
    """`pattern` with each head, on `axis`, repeated for a group of neighbouring query heads; or as it is."""

    pattern: Pattern
    axis: int

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        if steps := self._repeat(term):
            yield from self.pattern.match(steps[-1].args[0], found.cover(steps))
        yield from self.pattern.match(term, found)

    def _repeat(self, term: Node) -> list[Node]:
        if not is_tensor(term) or value(term).dim() != 4:
            return []
        if term.target == aten.repeat_interleave.self_int:
            return [term] if arguments(term)["dim"] in (self.axis, self.axis - 4) else []
        if not is_reshape(term) or (wide := source_of(term)).target != aten.expand.default:
            return []
        if not is_reshape(narrow := source_of(wide)) or value(wide).dim() != 5:
            return []
        shape, after = list(value(source_of(narrow)).shape), self.axis + 1
        copies = value(wide).size(after)
        expected = [
            (narrow, [*shape[:after], 1, *shape[after:]]),
            (wide, [*shape[:after], copies, *shape[after:]]),
            (term, [size * copies if axis == self.axis else size for axis, size in enumerate(shape)]),
        ]
        return [term, wide, narrow] if all(same_shape(value(n).shape, s) for n, s in expected) else []
