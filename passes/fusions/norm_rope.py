"""QK-norm and RoPE, written straight into the buffer that joins the streams of text and image tokens."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from rewriter import ops
from rewriter.extend import (
    Anything,
    Exact,
    Found,
    Fusion,
    Match,
    Pattern,
    Through,
    as_pattern,
    aten,
    call,
    is_reshape,
    read,
    require,
    same_shape,
    same_size,
)
from rewriter.ops.fused import joint_rope, norm_rope


@dataclass
class _InAnyLayout(Pattern):
    """`pattern`, or its copy in another memory order, which the engine adds to keep a replaced value's strides."""

    pattern: Pattern

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        yield from self.pattern.match(term, found)
        copy = call(aten.contiguous.default, call(aten.permute.default, Anything("source"), Anything("there")))
        for chain in call(aten.permute.default, copy, Anything("back")).match(term, Found()):
            source, there, back = chain.bound.values()
            if [there[axis] % len(there) for axis in back] == list(range(len(there))):
                yield from self.pattern.match(source, found.cover(chain.covered))


def _normed(i: int) -> Pattern:
    """The norm of stream `i`, after which heads may be split off, or swapped with the tokens."""
    norm = _InAnyLayout(call(ops.rms_norm, Exact(f"x{i}"), Anything(f"weight{i}"), Anything("eps")))
    split = Through(is_reshape, norm).named(f"split{i}")
    return split | call(aten.transpose.int, split, Anything(f"axis{i}"), Anything(f"other_axis{i}"))


def _rotated(x: Pattern, i: int | str) -> Pattern:
    return _InAnyLayout(call(ops.rope, x, Exact(f"cos{i}"), Exact(f"sin{i}"), Anything("interleaved")))


@dataclass
class _Streams(Pattern):
    """A `cat` whose i-th input is `stream(i)`."""

    stream: Callable[[int], Pattern]

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        joined, _ = read(term)
        if joined and joined.target == aten.cat.default:
            streams = as_pattern([self.stream(i) for i in range(len(joined.args[0]))])
            yield from call(aten.cat.default, streams, Anything("axis")).match(term, found)


class _Stream(NamedTuple):
    x: Tensor
    split: Tensor  # the norm's result, after any reshape
    swap: tuple[int, int]
    weight: Tensor | None
    cos: Tensor | None
    sin: Tensor | None

    @property
    def norm_axes(self) -> int | None:
        if same_shape(self.x.shape, self.split.shape):
            return 1 if all(axis % self.x.dim() != self.x.dim() - 1 for axis in self.swap) else None
        return 2 if same_shape(self.x.shape[:-1], self.split.shape[:-2]) and self.swap == (0, 0) else None

    def as_rotated(self) -> Tensor:
        x = self.x.unflatten(-1, (-1, int(self.split.size(-1)))) if self.norm_axes == 2 else self.x
        return x if self.swap == (0, 0) else x.transpose(*self.swap)


def _streams(m: Match) -> list[_Stream]:
    streams: list[_Stream] = []
    while f"x{(i := len(streams))}" in m:
        names = ("x", "split", "axis", "other_axis", "weight", "cos", "sin")
        x, split, axis, other_axis, *rest = (getattr(m, f"{name}{i}") for name in names)
        streams.append(_Stream(x, split, (axis or 0, other_axis or 0), *rest))
    return streams


def _split_table(table: Tensor, streams: list[Tensor], axis: int) -> list[Tensor]:
    """Each stream's part of a table for all of them. The axis counts from the end."""
    if table.dim() < -axis or same_size(table.size(axis), 1):
        return [table] * len(streams)
    return list(table.split([x.size(axis) for x in streams], axis))


def _joins_tokens(m: Match) -> bool:
    are_alike = all(stream.x.dim() > 1 and stream.x.dtype == m.out.dtype for stream in _streams(m))
    return are_alike and (m.axis is None or m.axis % m.out.dim() != m.out.dim() - 1)


class NormRope(Fusion):
    op = norm_rope
    pattern = (
        _Streams(lambda i: _rotated(_normed(i), i) | _normed(i))
        | _rotated(_Streams(_normed), "")
        | _rotated(_normed(0), 0)
    )

    def resembles(self, m: Match) -> bool:
        return "interleaved" in m and _joins_tokens(m)

    def check(self, m: Match) -> None:
        axes = {stream.norm_axes for stream in _streams(m)}
        require(None not in axes, "the channels are regrouped between the norm and RoPE")
        require(len(axes) == 1, "the streams are normalized over different axes")

    def arguments(self, m: Match) -> tuple[Any, ...]:
        streams = _streams(m)
        tensors, axis = [stream.as_rotated() for stream in streams], (m.axis or 0) % m.out.dim() - m.out.dim()
        tables: Any = [[stream.cos for stream in streams], [stream.sin for stream in streams]]
        if "cos" in m:
            tables = [_split_table(table, tensors, axis) for table in (m.cos, m.sin)]
        weights = [stream.weight for stream in streams]
        return tensors, weights, *tables, m.eps, streams[0].norm_axes, m.interleaved, axis


class JointRope(Fusion):
    op = joint_rope
    pattern = _Streams(lambda i: _rotated(Exact(f"x{i}"), i))

    def resembles(self, m: Match) -> bool:
        return "x1" in m and _joins_tokens(m)

    def arguments(self, m: Match) -> tuple[Any, ...]:
        tensors, *_, cosines, sines = map(list, zip(*_streams(m), strict=True))
        return tensors, cosines, sines, m.interleaved, m.axis % m.out.dim() - m.out.dim()
