"""Turns a new tensor that is filled piece by piece, as in `out[..., ::2] = a; out[..., 1::2] = b`, into a join."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor
from torch.fx import Node

from rewriter.extend import Memory, Pass, Refusal, Stage, Unit, arguments, aten, replace_all, same_shape, value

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


def _positions(piece: Node, size: int) -> range:
    given = {name: None if x is None else int(value(x)) for name, x in list(arguments(piece).items())[2:]}
    if (index := given.get("index")) is not None:
        return range(index % size, index % size + 1)
    return range(size)[given["start"] : given["end"] : given["step"]]


def _plan(buffer: Node, pieces: list[Node]) -> tuple[list[Node], _Join] | None:
    """The pieces in order, and how to join them, if they fill the buffer exactly once."""
    kinds = {(piece.target, arguments(piece)["dim"] % value(buffer).dim()) for piece in pieces}
    (target, axis), *others = kinds
    # Slices of another axis than the last are usually of tokens, whose number must stay free.
    if others or (target == aten.slice.Tensor and axis != value(buffer).dim() - 1):
        return None
    size = int(value(buffer).size(axis))
    spans = {piece: _positions(piece, size) for piece in pieces}
    pieces = sorted(pieces, key=lambda piece: spans[piece].start)
    if [position for piece in pieces for position in spans[piece]] == list(range(size)):
        join = torch.stack if target == aten.select.int else torch.cat
        return pieces, lambda parts: join(list(parts), axis)
    if size % 2 == 0 and [spans[piece] for piece in pieces] == [range(0, size, 2), range(1, size, 2)]:
        return pieces, lambda parts: torch.stack(list(parts), -1).flatten(-2)
    return None


def _join(buffer: Node, memory: Memory) -> None:
    writes = {piece: write for piece in buffer.users if (write := _write_through(piece))}
    if len(writes) < 2:
        return
    last = max(writes.values())
    sources = {piece: write.all_input_nodes[-1] for piece, write in writes.items()}
    is_read_early = any(user < last for user in buffer.users if user not in writes)
    if is_read_early or memory.writes_to(sources.values()) or not (plan := _plan(buffer, list(writes))):
        return
    pieces, join = plan
    like = value(buffer)
    if not all(same_shape(value(sources[piece]).shape, value(piece).shape) for piece in pieces):
        return

    def joined(parts: list[Tensor]) -> list[Tensor]:
        return [
            join(
                [
                    x if x.dtype == like.dtype and x.device == like.device else x.to(like.device, like.dtype)
                    for x in parts
                ]
            )
        ]

    with suppress(Refusal):
        replace_all([buffer], last, joined, [sources[piece] for piece in pieces])
        for piece, write in writes.items():
            last.graph.erase_node(write)
            last.graph.erase_node(piece)


def _join_writes(unit: Unit) -> None:
    for node in list(unit.graph.nodes):
        if getattr(node.target, "overloadpacket", None) in _FACTORIES:
            _join(node, Memory(unit.graph))


join_writes = Pass("join_writes", Stage.NORMALIZE, _join_writes)
