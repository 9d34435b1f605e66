"""Turns `x[:, a:] = y` into a join, since a tensor that is written to cannot be split."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from rewriter._torch.tensors import size_hint
from rewriter.ir.aliasing import Memory, storages, writes, written_by
from rewriter.ir.edit import emit, erase_unused, infer
from rewriter.ir.nodes import arguments, aten, source_of, value
from rewriter.parallel.axes import order_of, windows


def join_written_slices(graph: Graph) -> None:
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        piece = source_of(write)
        found = [(axis, x) for axis in range(value(piece).dim()) for x in windows(piece, axis)]
        if piece.target == aten.slice.Tensor and found and _is_read_only_through(source_of(piece), write):
            _join(write, source_of(piece), found[0][0], found[0][1].offset)


def _is_read_only_through(whole: Node, write: Node) -> bool:
    """After the write, nothing else may show that memory: no other view of it, and no later write."""
    graph, memory = write.graph, storages(whole)
    aliases = [x for x in graph.nodes if x < write and x is not whole and storages(x) & memory]
    if Memory.INPUTS in Memory(graph).of([whole]) or write.users or not all(map(size_hint, value(whole).stride())):
        return False
    is_written_again = any(x is not write and storages(written_by(x)) & memory for x in writes(graph))
    is_returned = memory & storages(graph.output_node().args)
    return not (is_written_again or is_returned or any(user > write for x in aliases for user in x.users))


def _join(write: Node, whole: Node, axis: int, start: Any) -> None:
    piece, length, total = source_of(write), value(source_of(write)).size(axis), value(whole).size(axis)
    has_head, has_tail = bool(start > 0), bool(start + length < total)
    order = order_of(value(whole))  # which later code may rely on

    def joined(whole: Tensor, piece: Tensor, new: Tensor, start: Any) -> Tensor:
        start = start if has_head and start >= 0 else start + whole.size(axis) if has_head else 0
        parts = [new.to(piece.device, piece.dtype).expand(piece.shape)]
        parts[:0] = [aten.slice(whole, axis, 0, start)] if has_head else []
        parts += [aten.slice(whole, axis, start + piece.size(axis))] if has_tail else []
        whole = torch.cat([part.permute(order) for part in parts], order.index(axis))
        return whole.permute([order.index(x) for x in range(len(order))])

    result, _ = emit(write, joined, whole, piece, write.args[1], arguments(piece)["start"])
    whole.replace_all_uses_with(result, lambda user: user > write)
    write.graph.erase_node(write)
    erase_unused([piece])
    for view in [x for x in result.graph.nodes if x > result and storages(x) & storages(whole)]:
        infer(view)
