"""Finds out what a run of slices, joins, reshapes and negations does to a tensor's channels.

There are dozens of ways to split a head into pairs. So this knows none of them: it runs the model's own
operators on the channel numbers 1, 2, 3, ... and reads the answer. A negated channel comes out negative.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from rewriter.extend import (
    Found,
    Operand,
    Pattern,
    arguments,
    aten,
    is_cast,
    is_reshape,
    is_tensor,
    same_shape,
    same_value,
    size_hint,
    value,
)
from rewriter.ir.nodes import trusted_size

from .paths import path_to

_MOST_MOVES = 64
_JOINS = {aten.cat.default, aten.stack.default}
_MOVES = _JOINS | {
    aten.chunk.default,
    aten.flip.default,
    aten.narrow.default,
    aten.neg.default,
    aten.permute.default,
    aten.roll.default,
    aten.select.int,
    aten.slice.Tensor,
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.tensor_split.sections,
    aten.transpose.int,
    aten.unbind.int,
    operator.getitem,
}


def inputs_of(term: Any) -> list[Node]:
    """The tensors that `term` rearranges; none if it does anything else."""
    if not isinstance(term, Node):
        return []
    is_negation = term.target == aten.mul.Tensor and term.args[1] == -1
    if not (term.target in _MOVES or is_reshape(term) or is_cast(term) or is_negation):
        return []
    return list(term.args[0]) if term.target in _JOINS else [term.args[0]]  # type: ignore[arg-type,list-item]


def _path(term: Node, sources: Sequence[Node]) -> set[Node] | None:
    return path_to(term, lambda node: any(same_value(node, source) for source in sources), inputs_of, _MOST_MOVES)


class _OtherAxis(Exception):
    """An operator touches an axis before the channels."""


@dataclass(frozen=True)
class ChannelMap:
    """Where the channels of `sources` are in `node`. The first `rank` axes must pass through untouched."""

    node: Node
    sources: Sequence[Node]
    rank: int
    assumed: list[Any] = field(default_factory=list)  # the symbolic sizes that `numbers` took at their traced value
    _results: dict[Node, Any] = field(default_factory=dict)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, ChannelMap) and same_value(self.node, other.node)

    @property
    def value(self) -> Tensor:
        return value(self.node)

    @cached_property
    def numbers(self) -> list[int]:
        """The channel at each position of the node's later axes; empty if it moves the earlier ones."""
        try:
            return self._run(self.node).flatten().tolist()
        except _OtherAxis:
            return []

    def shaped(self, flat: Tensor) -> Tensor:
        """`flat` with its last axis split like the node's channels."""
        sizes = self._shape(self.node)[self.rank :]
        return flat if len(sizes) == 1 else flat.unflatten(-1, sizes)

    def _run(self, node: Node) -> Any:
        if node not in self._results:
            self._results[node] = self._evaluate(node)
        return self._results[node]

    def _evaluate(self, node: Node) -> Any:
        first = 1
        for source in self.sources:
            count = prod(self._shape(source))
            if same_value(node, source):
                return torch.arange(first, first + count, device="cpu").reshape(self._shape(source))
            first += count
        if is_reshape(node) or is_cast(node):
            return self._run(inputs_of(node)[0]).reshape(self._shape(node))
        if node.target is not operator.getitem and min(self._axes(node), default=self.rank) < self.rank:
            raise _OtherAxis
        moved = inputs_of(node)
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda n: self._run(n) if n in moved else self._fixed(value(n))
        )
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def _fixed(self, size: Any) -> int:
        if size_hint(size) is None:  # it depends on the data
            if not (guess := trusted_size(size)):
                raise _OtherAxis
            return guess
        self.assumed.append(size)
        return int(size_hint(size))

    def _shape(self, node: Node) -> list[int]:
        shape, leading = value(node).shape, value(self.node).shape[: self.rank]
        if not same_shape(shape[: self.rank], leading):
            raise _OtherAxis
        return [1] * self.rank + [self._fixed(size) for size in shape[self.rank :]]

    @staticmethod
    def _axes(node: Node) -> list[int]:
        given = arguments(node)
        rank = value(inputs_of(node)[0]).dim() + (node.target == aten.stack.default)
        if node.target == aten.permute.default:
            return [to for to, axis in enumerate(given["dims"]) if to != axis % rank]
        axes = [given[name] for name in ("dim", "dim0", "dim1") if name in given]
        return [axis % rank for axis in (given["dims"] or [0] if "dims" in given else axes)]


@dataclass
class Channels(Pattern):
    """Any rearrangement of the channels of `x` into the last `axes` axes. Binds `name` to a ChannelMap."""

    x: Operand
    name: str
    axes: int = 1

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        if not is_tensor(term) or (rank := value(term).dim() - self.axes) < 0:
            return
        ancestors = [term]
        while (inputs := inputs_of(ancestors[-1])) and len(ancestors) <= _MOST_MOVES:
            ancestors.append(inputs[0])
        # A source with one channel axis makes the tidiest op, so those are tried first.
        for candidate in sorted(filter(is_tensor, ancestors), key=lambda node: value(node).dim() != rank + 1):
            for bound in self.x.match(candidate, found):
                source = bound.bound[self.x.name]
                if value(source).dim() > rank and (path := _path(term, [source])) is not None:
                    yield from bound.cover(path).bind(self.name, ChannelMap(term, [source], rank))


@dataclass
class Joined(Pattern):
    """`pattern`, with `name` bound to where the channels of the variables `parts` end up in it."""

    pattern: Pattern
    parts: Sequence[str]
    name: str
    axes: int = 1

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        for inner in self.pattern.match(term, found):
            sources = [inner.bound[part] for part in self.parts]
            if all(map(is_tensor, sources)) and _path(term, sources) is not None:
                yield from inner.bind(self.name, ChannelMap(term, sources, value(sources[0]).dim() - self.axes))


def specialize(*maps: ChannelMap | None) -> None:
    """Guards on the sizes that they assumed. Only for a likely match, since another size then recompiles."""
    for channel_map in filter(None, maps):
        for size in channel_map.assumed if channel_map.numbers else ():
            int(size)


def is_even_range(numbers: list[int]) -> bool:
    """Whether `numbers` are an even count of consecutive channels, in order and not negated."""
    if not numbers or numbers[0] < 0 or len(numbers) % 2:
        return False
    return numbers == list(range(numbers[0], numbers[0] + len(numbers)))


def paired(first: list[int], second: list[int], interleaved: bool) -> list[int]:
    """The channels of both lists, alternating or one list after the other."""
    return [n for pair in zip(first, second, strict=False) for n in pair] if interleaved else first + second


def slice_channels(x: Tensor, rank: int, run: Sequence[int]) -> Tensor:
    """The consecutive channels `run` of x, on one axis."""
    flat = x.flatten(rank) if x.dim() > rank + 1 else x
    return flat if len(run) == flat.size(-1) else flat[..., run[0] - 1 : run[-1]]


def per_channel(table: Tensor, interleaved: bool, for_second: Tensor | None = None) -> Tensor:
    """A table with one value for each pair, widened to one for each channel."""
    return torch.stack([table, table if for_second is None else for_second], -1 if interleaved else -2).flatten(-2)
