"""Rewrites `(1 + scale)[:, None]` as `1 + scale[:, None]`, which brings the sum next to its use."""

from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.fx import Node

from rewriter.extend import Memory, Refusal, Unit, aten, is_reshape, is_tensor, replace, source_of

_ANY_STRIDES: dict[Any, Any] = {aten.view.default: aten.reshape.default, aten.view_as.default: aten.reshape_as.default}


def _is_offset(node: Node) -> bool:
    is_sum = node.target == aten.add.Tensor and is_tensor(node.args[0]) and not node.kwargs
    return is_sum and isinstance(node.args[1], int | float) and len(node.users) == 1


def _reshape_then_add(view: Node, add: Node) -> None:
    # The addend may not have the strides that `view` needs.
    reshape = _ANY_STRIDES.get(view.target, view.target)

    def swapped(x: Tensor, *args: object) -> Tensor:
        return reshape(x, *args, **view.kwargs) + add.args[1]

    with suppress(Refusal):
        replace(view, swapped, add.args[0], *view.args[1:])


def sink_offsets(unit: Unit) -> None:
    memory = Memory(unit.graph)
    for view in list(unit.graph.nodes):
        if is_reshape(view) and _is_offset(add := source_of(view)) and not memory.writes_to([add, source_of(add)]):
            _reshape_then_add(view, add)
