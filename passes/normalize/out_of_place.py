"""Turns `x.mul_(y)` and its like into `x * y` where nothing else can see the write."""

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
    Pass,
    Stage,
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
def _twin(target: OpOverload) -> OpOverload | None:
    """The overload that takes the same arguments. Its name may differ: `pow_.Scalar` is `pow.Tensor_Scalar`."""
    name = target.__name__.partition(".")[0]
    packet = getattr(aten, name.removesuffix("_"), None) if name.endswith("_") and target.namespace == "aten" else None
    for twin in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
        if (torch.Tag.pointwise in twin.tags or name == "masked_fill_") and _signature(twin) == _signature(target):
            return twin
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


def _out_of_place(unit: Unit) -> None:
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
            and (twin := _twin(node.target))
        ):
            old = value(source_of(node))
            with symbolically(old):
                new = twin(*value(node.args), **value(node.kwargs))
            if new.dtype == old.dtype and same_strides(new, old):
                # The fake keeps its storage: aliasing that is assumed and not there only ever refuses.
                node.target = twin
                _skip_copy(node, memory)


out_of_place = Pass("out_of_place", Stage.NORMALIZE, _out_of_place)
