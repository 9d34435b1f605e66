"""Patterns for one step of a loop over tokens. They expect `t` and the state's `shape` to be bound."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rewriter.extend import Found, Pattern, arguments, as_pattern, aten, is_tensor, read, reshaped, same_shape, value

from .contractions import einsum_orders, subscripts


@dataclass
class Token(Pattern):
    """The current token of a tensor. Binds `name` to the tensor, and `name_axis` to its token axis."""

    name: str

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        if not is_tensor(term):
            return
        whole, covered = term, [term]
        if term.target is operator.getitem and term.args[0].target == aten.unbind.int:
            whole, index = term.args
            covered.append(whole)
        elif term.target == aten.select.int:
            index = arguments(term)["index"]
        elif term.target == aten.slice.Tensor and arguments(term)["end"] == found.bound["t"] + 1:
            index = arguments(term)["start"]
        else:
            return
        if index == found.bound["t"]:
            source, axis = whole.args[0], arguments(whole)["dim"]
            for bound in found.cover(covered).bind(self.name, source):
                yield from bound.bind(f"{self.name}_axis", axis % value(source).dim())


@dataclass
class Shaped(Pattern):
    """`pattern`, if the axes after the state's leading ones are `ends`: each "K", "V" or "1"."""

    pattern: Pattern
    ends: str

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        *leading, keys, values = found.bound["shape"]
        sizes = [{"K": keys, "V": values, "1": 1}[end] for end in self.ends]
        if is_tensor(term) and same_shape(value(term).shape, [*leading, *sizes]):
            yield from reshaped(self.pattern).match(term, found)


@dataclass
class Einsum(Pattern):
    """An einsum of two operands, in either order, that is `equation` after their common leading axes."""

    equation: str
    operands: Sequence[Pattern]

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        expr, covered = read(term)
        for pair, names in einsum_orders(expr):
            wanted = subscripts(self.equation, [value(x).dim() for x in pair])
            if wanted and _numbered(names) == _numbered(wanted):
                yield from as_pattern(list(self.operands)).match(pair, found.cover(covered))


def _numbered(names: list[list[str]]) -> list[list[int]]:
    numbers: dict[str, int] = {}
    return [[numbers.setdefault(axis, len(numbers)) for axis in name] for name in names]
