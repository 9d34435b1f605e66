"""Turns in-place arithmetic, such as `x.mul_(y)`, into its functional form where nothing else sees the write."""

from collections.abc import Hashable
from functools import cache

import torch
from torch.fx import Node

from rewriter._torch import OpOverload
from rewriter._torch.operators import schema
from rewriter._torch.tensors import symbolically
from rewriter.extend import (
    IN_AUTOCAST,
    Memory,
    Unit,
    aten,
    erase_unused,
    reshapes_in_place,
    same_strides,
    source_of,
    value,
    written_by,
)


@cache
def _functional_form(target: OpOverload) -> OpOverload | None:
    """The out-of-place overload with the same arguments, such as `pow.Tensor_Scalar` for `pow_.Scalar`."""
    name = target.__name__.partition(".")[0]
    packet = getattr(aten, name.removesuffix("_"), None) if name.endswith("_") and target.namespace == "aten" else None
    for op in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
        if (torch.Tag.pointwise in op.tags or name == "masked_fill_") and _signature(op) == _signature(target):
            return op
    return None


def _signature(op: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in schema(op).arguments]


def _skip_copy(node: Node, memory: Memory) -> None:
    """`x.clone().add_(y)` no longer needs its copy, unless something else has used it, such as to write to a part."""
    copy = source_of(node)
    if (
        copy.target == aten.clone.default
        and len(copy.users) == 1
        and same_strides(value(copy), value(copy.args[0]))
        and not memory.writes_to([source_of(copy)])
    ):
        node.replace_input_with(copy, source_of(copy))
        erase_unused([copy])


def out_of_place(unit: Unit) -> None:
    if reshapes_in_place(unit.graph) or unit.graph.find_nodes(op="call_function", target=aten.as_strided.default):
        return  # a view may then reach memory that its source does not show
    memory = Memory(unit.graph)
    last_use: dict[Hashable, Node] = {}  # of each piece of memory, through the nodes seen so far
    for node in unit.graph.nodes:
        pieces = memory.of([node])
        # The old contents, and every earlier view of them, must be dead after the write.
        is_private = Memory.INPUTS not in pieces and all(last_use.get(piece, node) <= node for piece in pieces)
        for piece in pieces:
            last_use[piece] = max([last_use.get(piece, node), *node.users])
        if (
            is_private
            and not node.meta.get(IN_AUTOCAST)
            and isinstance(node.target, OpOverload)
            and written_by(node)
            and (functional := _functional_form(node.target))
        ):
            old = value(source_of(node))
            with symbolically(old):
                new = functional(*value(node.args), **value(node.kwargs))
            if new.dtype == old.dtype and same_strides(new, old):
                # The fake keeps its storage: aliasing that is assumed and not there only ever refuses.
                node.target = functional
                _skip_copy(node, memory)
