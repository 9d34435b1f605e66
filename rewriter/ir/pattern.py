"""Patterns: expressions over variables that match subgraphs, with backtracking."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import permutations, product
from typing import Any

from torch.fx import Node

from rewriter._torch import OpOverload
from rewriter.ir.aliasing import same_value
from rewriter.ir.nodes import aten, defaults, is_cast, is_reshape, is_tensor, is_widening
from rewriter.ir.spellings import ADD, MUL, Expr, inverse, normal_form, number, read
from rewriter.ops.op import Op, target_of


@dataclass(frozen=True)
class Found:
    """A match in progress."""

    bound: Mapping[str, Any] = field(default_factory=dict)
    covered: frozenset[Node] = frozenset()
    operands: tuple[str, ...] = ()  # the variables that were bound through widening casts

    def cover(self, nodes: Iterable[Node]) -> "Found":
        return Found(self.bound, self.covered.union(nodes), self.operands)

    def bind(self, name: str, term: Any, *, operand: bool = False) -> Iterator["Found"]:
        if name not in self.bound:
            yield Found({**self.bound, name: term}, self.covered, (*self.operands, name) if operand else self.operands)
        elif same_value(self.bound[name], term):
            yield self


class Pattern(ABC):
    """`+` and `*` match in any order and grouping; `a | b` tries `a` first. Casts inside are looked through."""

    @abstractmethod
    def match(self, term: Any, found: Found) -> Iterator[Found]:
        """Yields `found`, extended, once for each way in which `term` fits."""

    def choices(self) -> Sequence["Pattern"]:
        return [self]

    @cached_property
    def _variables(self) -> frozenset[str] | None:
        fields = vars(self)
        inner = [*fields.get("patterns", ()), *fields.get("parts", ()), fields.get("pattern"), fields.get("args")]
        found: list[Any] = [variables(part) for part in inner if part is not None]
        return None if None in found else frozenset([fields["name"]] if "name" in fields else []).union(*found)

    def named(self, name: str) -> "Pattern":
        """Also binds what this matches, so that a condition can look at it."""
        return _Named(self, name)

    def unless(self, other: "Pattern") -> "Pattern":
        """Does not match what `other` matches. The variables of `other` are its own."""
        return _Unless(self, other)

    def __getitem__(self, index: int) -> "Pattern":
        """One result of a call that has several."""
        return _Item(self, index)

    def __or__(self, other: Any) -> "Pattern":
        return _Either([*self.choices(), *as_pattern(other).choices()])

    def __add__(self, other: Any) -> "Pattern":
        return _chain(ADD, self, other)

    def __mul__(self, other: Any) -> "Pattern":
        return _chain(MUL, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Pattern":
        return self * -1

    def __sub__(self, other: Any) -> "Pattern":
        return self + -other

    def __truediv__(self, other: "Pattern | float") -> "Pattern":
        return self * _normalized(inverse(other))

    def __rsub__(self, other: float) -> "Pattern":
        return -self + other

    def __rtruediv__(self, other: float) -> "Pattern":
        return _normalized(inverse(self)) if other == 1 else _normalized(inverse(self)) * other

    def __pow__(self, exponent: "Pattern | float") -> "Pattern":
        return call(aten.pow.Tensor_Scalar, self, exponent)


@dataclass
class Operand(Pattern):
    """A tensor, as it was before any widening cast. Results get it in a dtype that holds the output's."""

    name: str

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        while is_widening(term):
            found, term = found.cover([term]), term.args[0]
        if is_tensor(term):
            yield from found.bind(self.name, term, operand=True)


@dataclass
class Exact(Pattern):
    """A tensor with its casts, for operators such as matmul whose precision is their operands'."""

    name: str

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        if is_tensor(term):
            yield from found.bind(self.name, term)


@dataclass
class Number(Pattern):
    name: str

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        if (known := number(term)) is not None:
            yield from found.bind(self.name, known)


@dataclass
class Anything(Pattern):
    """Any argument: an axis, a flag, a tensor or None."""

    name: str

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        if not isinstance(term, Expr):
            yield from found.bind(self.name, term)


@dataclass
class _Literal(Pattern):
    literal: Any

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        known = number(term)
        if (known if isinstance(known, int | float) else term) == self.literal:
            yield found


@dataclass
class _Each(Pattern):
    patterns: Sequence[Pattern]

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        if not isinstance(term, list | tuple) or len(term) != len(self.patterns):
            return
        if not term:
            yield found
            return
        for partial in self.patterns[0].match(term[0], found):
            yield from _Each(self.patterns[1:]).match(term[1:], partial)


@dataclass
class _Either(Pattern):
    patterns: Sequence[Pattern]

    def choices(self) -> Sequence[Pattern]:
        return self.patterns

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        expr, _ = read(term)  # once, to pass over the many choices that begin with another call
        for pattern in self.patterns:
            if not isinstance(pattern, _Chain | _Call) or (expr and expr.target == pattern.target):
                yield from pattern.match(term, found)


@dataclass
class _Named(Pattern):
    pattern: Pattern
    name: str

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        for inner in self.pattern.match(term, found):
            yield from inner.bind(self.name, term)


@dataclass
class _Unless(Pattern):
    pattern: Pattern
    other: Pattern

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        if next(self.other.match(term, Found()), None) is None:
            yield from self.pattern.match(term, found)


@dataclass
class _Item(Pattern):
    pattern: Pattern
    index: int

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        if isinstance(term, Node) and term.target is operator.getitem and term.args[1] == self.index:
            yield from self.pattern.match(term.args[0], found.cover([term]))


@dataclass
class _Call(Pattern):
    target: OpOverload
    args: Pattern

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        expr, covered = read(term)
        if expr and expr.target == self.target:
            yield from self.args.match(expr.args, found.cover(covered))


@dataclass
class _Chain(Pattern):
    """A sum or a product."""

    target: OpOverload
    parts: Sequence[Pattern]

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        for terms, covered in self._split(term, len(self.parts)):
            for order in permutations(terms):
                yield from _Each(self.parts).match(order, found.cover(covered))

    def _split(self, term: Any, count: int) -> Iterator[tuple[list[Any], list[Node]]]:
        if count == 1:
            yield [term], []
            return
        expr, covered = read(term)
        if expr and expr.target == self.target:
            for left in range(1, count):
                halves = self._split(expr.args[0], left), self._split(expr.args[1], count - left)
                for (a, under_a), (b, under_b) in product(*halves):
                    yield a + b, covered + under_a + under_b


@dataclass
class Through(Pattern):
    """`pattern` under any run of one-input nodes that `skips` accepts, the shortest run first."""

    skips: Callable[[Any], bool]
    pattern: Pattern

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        yield from self.pattern.match(term, found)
        if self.skips(term):
            yield from self.match(term.args[0], found.cover([term]))


def variables(pattern: Pattern) -> frozenset[str] | None:
    """The names that a pattern can bind. None if it holds a pattern class of a rule's own, which may bind anything."""
    return pattern._variables if type(pattern).__module__ == __name__ else None


def as_pattern(thing: Any) -> Pattern:
    if isinstance(thing, list):
        return _Each([as_pattern(item) for item in thing])
    return thing if isinstance(thing, Pattern) else _Literal(thing)


def call(op: OpOverload | Op, *args: Any, **kwargs: Any) -> Pattern:
    """A call of an ATen operator or an op. Arguments that are left out must have their default value."""
    target = target_of(op)
    named = defaults(target)
    named = {**named, **dict(zip(named, args, strict=False)), **kwargs}
    args = tuple(named.values())
    return _Call(target, as_pattern(list(args))) if target is MUL else _normalized(normal_form(target, args))


def _normalized(thing: Any) -> Pattern:
    """The pattern for an expression in normal form, which is how the matcher reads a graph's `rsqrt` or `sub`."""
    if not isinstance(thing, Expr):
        return as_pattern(thing)
    args = list(map(_normalized, thing.args))
    return _chain(thing.target, *args) if thing.target in (ADD, MUL) else _Call(thing.target, _Each(args))


def reshaped(pattern: Pattern) -> Pattern:
    return Through(lambda term: is_reshape(term) or is_cast(term), pattern)


def _chain(target: OpOverload, left: Pattern, right: Any) -> Pattern:
    def parts(pattern: Pattern) -> Sequence[Pattern]:
        return pattern.parts if isinstance(pattern, _Chain) and pattern.target == target else [pattern]

    pairs = product(left.choices(), as_pattern(right).choices())
    return _Either([_Chain(target, [*parts(a), *parts(b)]) for a, b in pairs])
