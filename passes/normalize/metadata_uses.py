"""Asking for a tensor's size or dtype is no use of its values, so it must not keep the tensor from fusing.

Each such question goes to the first tensor in the graph that gives the same answer.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rewriter.extend import Pass, Stage, Unit, aten, is_tensor, reshapes_in_place, value


def _kind(x: Tensor) -> Hashable:
    return x.dtype, x.device, x.layout


def _shape(x: Tensor) -> Hashable:
    return str(x.shape)


def _layout(x: Tensor) -> Hashable:
    return (_kind(x), _shape(x), str(x.stride())) if x.layout == torch.strided else id(x)


# The position of the argument that is only asked, and what about.
_QUESTIONS: dict[Any, tuple[int, Callable[[Tensor], Hashable]]] = {
    **dict.fromkeys([aten.type_as], (1, _kind)),
    **dict.fromkeys([aten.view_as, aten.reshape_as, aten.expand_as], (1, _shape)),
    **dict.fromkeys([aten.new_empty, aten.new_full, aten.new_ones, aten.new_zeros], (0, _kind)),
    **dict.fromkeys([aten.empty_like, aten.full_like, aten.ones_like, aten.zeros_like], (0, _layout)),
}


def _metadata_uses(unit: Unit) -> None:
    if reshapes_in_place(unit.graph):
        return
    first: dict[Hashable, Node] = {}
    sizes: dict[str, tuple[Node, int]] = {}
    for node in unit.graph.nodes:
        if node.target == aten.sym_size.int:
            node.args = sizes.get(str(value(node)), node.args)
        elif question := _QUESTIONS.get(getattr(node.target, "overloadpacket", None)):
            position, answer = question
            node.update_arg(position, first.get(answer(value(node.args[position])), node.args[position]))
        if is_tensor(node):
            for answer in (_kind, _shape, _layout):
                first.setdefault(answer(value(node)), node)
            for axis, size in enumerate(value(node).shape):
                sizes.setdefault(str(size), (node, axis))


metadata_uses = Pass("metadata_uses", Stage.NORMALIZE, _metadata_uses)
