"""Removes dead code, and the casts, dropouts and slices that return their input."""

import sys

from torch.fx import Node

from rewriter.extend import Unit, arguments, aten, erase_unused, is_conversion, reshapes_in_place, source_of, storages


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


def drop_no_ops(unit: Unit) -> None:
    if not reshapes_in_place(unit.graph):
        for node in filter(_returns_its_input, list(unit.graph.nodes)):
            node.replace_all_uses_with(source_of(node))
            unit.graph.erase_node(node)
    erase_unused(unit.graph.nodes)
