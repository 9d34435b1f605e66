"""Drops dead code, and calls that return their input: idle casts, idle dropout and full slices."""

import sys

from torch.fx import Node

from rewriter.extend import (
    Pass,
    Stage,
    Unit,
    arguments,
    aten,
    erase_unused,
    is_conversion,
    reshapes_in_place,
    source_of,
    storages,
)


def _returns_its_input(node: Node) -> bool:
    if is_conversion(node) or node.target in (aten.contiguous.default, aten.alias.default, aten.detach_.default):
        return storages(node) == storages(node.args[0])
    if node.target in (aten.dropout.default, aten.dropout_.default):
        return not arguments(node)["train"] or arguments(node)["p"] == 0
    if node.target == aten.slice.Tensor:
        _, _, start, end, step = arguments(node).values()
        is_returned = any(user.op == "output" for user in node.users)  # the caller could tell by `is`
        return not is_returned and start in (None, 0) and end in (None, sys.maxsize) and step == 1
    return False


def _drop_no_ops(unit: Unit) -> None:
    for node in [] if reshapes_in_place(unit.graph) else list(unit.graph.nodes):
        if _returns_its_input(node):
            node.replace_all_uses_with(source_of(node))
            unit.graph.erase_node(node)
    erase_unused(unit.graph.nodes)


drop_no_ops = Pass("drop_no_ops", Stage.NORMALIZE, _drop_no_ops)
