"""Takes each size, dtype or layout from the first tensor in the graph that has it.

Reading a tensor's metadata is no use of its values, so it must not keep the tensor from being fused away.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rewriter.extend import Unit, aten, is_tensor, reshapes_in_place, value


def _kind(x: Tensor) -> Hashable:
    return x.dtype, x.device, x.layout


def _shape(x: Tensor) -> Hashable:
    return str(x.shape)


def _layout(x: Tensor) -> Hashable:
    return (_kind(x), _shape(x), str(x.stride())) if x.layout == torch.strided else id(x)


# For each operator: the position of the argument whose metadata alone it reads, and which metadata.
_METADATA_READS: dict[Any, tuple[int, Callable[[Tensor], Hashable]]] = {
    aten.type_as: (1, _kind),
    **dict.fromkeys([aten.view_as, aten.reshape_as, aten.expand_as], (1, _shape)),
    **dict.fromkeys([aten.new_empty, aten.new_full, aten.new_ones, aten.new_zeros], (0, _kind)),
    **dict.fromkeys([aten.empty_like, aten.full_like, aten.ones_like, aten.zeros_like], (0, _layout)),
}


def metadata_uses(unit: Unit) -> None:
    if reshapes_in_place(unit.graph):
        return
    first: dict[Hashable, Node] = {}
    sizes: dict[str, tuple[Node, int]] = {}
    for node in unit.graph.nodes:
        if node.target == aten.sym_size.int:
            node.args = sizes.get(str(value(node)), node.args)
        elif use := _METADATA_READS.get(getattr(node.target, "overloadpacket", None)):
            position, metadata = use
            node.update_arg(position, first.get(metadata(value(node.args[position])), node.args[position]))
        if is_tensor(node):
            for metadata in (_kind, _shape, _layout):
                first.setdefault(metadata(value(node)), node)
            for axis, size in enumerate(value(node).shape):
                sizes.setdefault(str(size), (node, axis))
