"""Turns a new tensor that is filled piece by piece, as in `out[..., ::2] = a`, into a `cat` or a `stack`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rewriter.extend import (
    Memory,
    Refusal,
    Unit,
    arguments,
    aten,
    replace_all,
    require,
    same_shape,
    size_hint,
    source_of,
    value,
)

_FACTORIES = {aten.empty, aten.zeros, aten.empty_like, aten.zeros_like, aten.new_empty, aten.new_zeros, aten.clone}
_Join = Callable[[Sequence[Tensor]], Tensor]


def _write_through(piece: Node) -> Node | None:
    """The `copy_` that is the only use of a slice."""
    users = list(piece.users)
    if piece.target in (aten.slice.Tensor, aten.select.int) and len(users) == 1:
        write = users[0]
        if write.target == aten.copy_.default and write.args[0] is piece and not write.users:
            return write
    return None


def _span(piece: Node, size: int, as_int: Callable[[Any], int]) -> range:
    given = {name: None if x is None else as_int(value(x)) for name, x in list(arguments(piece).items())[2:]}
    if (index := given.get("index")) is not None:
        return range(index % size, index % size + 1)
    return range(size)[given["start"] : given["end"] : given["step"]]


def _layout(buffer: Node, pieces: list[Node], as_int: Callable[[Any], int]) -> tuple[list[Node], _Join]:
    """The pieces in order, and how to join them. They must fill the buffer, or the first channels of a clone."""
    kinds = {(piece.target, arguments(piece)["dim"] % value(buffer).dim()) for piece in pieces}
    (target, axis), *others = kinds
    size, is_last = as_int(value(buffer).size(axis)), axis == value(buffer).dim() - 1
    spans = {piece: _span(piece, size, as_int) for piece in pieces}
    pieces = sorted(pieces, key=lambda piece: spans[piece].start)
    filled = sum(map(len, spans.values()))
    is_partial = buffer.target == aten.clone.default and is_last and target == aten.slice.Tensor
    require(not others and (filled == size or is_partial), "the pieces do not fill the tensor")
    # Longer slices of another axis are usually of tokens, whose number must stay free.
    require(is_last or filled == len(pieces), "the pieces are runs of tokens")
    if [position for piece in pieces for position in spans[piece]] == list(range(filled)):
        join = torch.stack if target == aten.select.int else torch.cat
        return pieces, lambda parts: join(list(parts), axis)
    are_neighbours = filled % 2 == 0 and [spans[piece] for piece in pieces] == [range(i, filled, 2) for i in (0, 1)]
    require(are_neighbours and is_last, "the pieces overlap")
    return pieces, lambda parts: torch.stack(list(parts), -1).flatten(-2)


def _hinted(size: Any) -> int:
    require(size_hint(size) is not None, "a size depends on the data")
    return int(size_hint(size))


def _join(buffer: Node, memory: Memory) -> None:
    writes = {piece: write for piece in buffer.users if (write := _write_through(piece))}
    require(len(writes) > 1, "it is not written piece by piece")
    last, like = max(writes.values()), value(buffer)
    sources = {piece: write.all_input_nodes[-1] for piece, write in writes.items()}
    original = source_of(buffer) if buffer.target == aten.clone.default else None
    require(all(user > last for user in buffer.users if user not in writes), "it is read before it is full")
    require(not memory.writes_to([*sources.values(), *filter(None, [original])]), "a piece may change")
    require(all(same_shape(value(x).shape, value(piece).shape) for piece, x in sources.items()), "a piece is broadcast")
    _layout(buffer, list(writes), _hinted)  # a dry run, since the real one pins the sizes
    pieces, join = _layout(buffer, list(writes), int)

    def joined(parts: list[Tensor], original: Tensor | None) -> list[Tensor]:
        new = join([x.to(like.dtype) if x.device == like.device else x.to(like.device, like.dtype) for x in parts])
        if original is None or same_shape(new.shape, like.shape):
            return [new]
        return [torch.cat([new, original[..., new.size(-1) :]], -1)]

    replace_all([buffer], last, joined, [sources[piece] for piece in pieces], original)
    for piece, write in writes.items():
        buffer.graph.erase_node(write)
        buffer.graph.erase_node(piece)


def join_writes(unit: Unit) -> None:
    for node in list(unit.graph.nodes):
        if getattr(node.target, "overloadpacket", None) in _FACTORIES:
            with suppress(Refusal):
                _join(node, Memory(unit.graph))
