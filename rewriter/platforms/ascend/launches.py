"""Passes that save launches. Nothing fuses an Ascend graph further, so each operator that is left in it costs one."""

from functools import partial
from typing import NamedTuple

import torch
from torch.fx import Node

from rewriter._torch.tensors import fake_mode, is_ordinary, size_hint
from rewriter.ir.aliasing import Memory, is_pure, is_view, reshapes_in_place, storages
from rewriter.ir.edit import erase_unused, replace
from rewriter.ir.nodes import aten, axis_order, is_reshape, is_tensor, source_of, value
from rewriter.ir.passes import Pass, Stage
from rewriter.ir.prologue import HOIST, is_movable
from rewriter.ir.unit import Unit


class LayoutCopy(NamedTuple):
    """A copy that changes only the layout, with the permutations around it."""

    source: Node
    steps: list[Node]
    order: list[int]  # what the steps do to the source's axes

    def drop_the_copy(self) -> None:
        """Turns the steps into views of the source, with the same values."""
        for step in self.steps:
            if step.target == aten.contiguous.default:
                step.target, step.args, step.kwargs = aten.alias.default, step.args[:1], {}
            with fake_mode([value(self.source)]):
                step.meta["val"] = step.target(*value(step.args), **step.kwargs)  # type: ignore[operator]


def layout_copy(node: Node) -> LayoutCopy | None:
    """The layout copy that `node` comes from, if there is one and nothing else uses it."""
    order, steps = list(range(value(node).dim())), []
    while len(node.users) == 1 and (axis_order(node) or node.target == aten.contiguous.default):
        order = [turn[axis] for axis in order] if (turn := axis_order(node)) else order
        steps.append(node)
        node = source_of(node)
    if not any(map(_copies, steps)) or Memory(node.graph).writes_to([node, *steps]):
        return None
    return LayoutCopy(node, steps[::-1], order)


def _copies(node: Node) -> bool:
    return storages(node) != storages(source_of(node))


def _drop_undone_copies(unit: Unit) -> None:
    """Removes the copies that give a replacement the old value's strides, where the next operator needs none."""
    if reshapes_in_place(unit.graph):
        return
    memory = Memory(unit.graph)
    for node in list(unit.graph.nodes):
        for found in filter(None, map(layout_copy, filter(is_tensor, node.all_input_nodes))):
            if node.users and (_undoes(node, found, memory) or _needs_no_copy(node, found)):
                found.drop_the_copy()
                if is_reshape(node):
                    replace(node, partial(node.target, **node.kwargs), *node.args)
                    break


def _undoes(node: Node, found: LayoutCopy, memory: Memory) -> bool:
    """Whether `node` copies it again, and may become a view of the source: no write and no caller could tell."""
    if not (is_reshape(node) and source_of(node) is found.steps[-1] and _copies(node)):
        return False
    escaping = memory.of(node.graph.output_node().all_input_nodes) | {Memory.INPUTS}
    return not (memory.writes_to([node]) or memory.of([found.source]) & escaping)


def _needs_no_copy(node: Node, found: LayoutCopy) -> bool:
    """Whether `node` is elementwise or a join, whose result is contiguous anyway, and the source is contiguous."""
    is_indifferent = node.target == aten.cat.default or torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_fresh = is_pure(node) and not is_reshape(node) and not is_view(node)
    was_in_order = found.order == sorted(found.order) and value(found.source).is_contiguous()
    return is_indifferent and is_fresh and was_in_order and is_tensor(node) and value(node).is_contiguous()


def _drop_double_negations(unit: Unit) -> None:
    """Removes `~~mask`, which is left where the vendor's mask was turned into SDPA's and back."""
    memory = Memory(unit.graph)
    for node in unit.graph.find_nodes(op="call_function", target=aten.bitwise_not.default):
        if (inner := source_of(node)).target == aten.bitwise_not.default:
            original = source_of(inner)
            is_private = not storages(node) & storages(unit.graph.output_node().args)
            if is_private and value(original).is_contiguous() and not memory.writes_to([node, inner, original]):
                node.replace_all_uses_with(original)
                erase_unused([node])


def _share_equal_work(unit: Unit) -> None:
    """Moves work on a block's tables, masks and conditioning to the prologue, which does equal work once."""
    if not unit.is_block:
        return
    output_sizes = [_sizes(node) for node in unit.graph.output_node().all_input_nodes if is_tensor(node)]
    shared: set[Node] = set()
    for node in unit.graph.nodes:
        if not is_movable(node) or (is_tensor(node) and not is_ordinary(value(node))):
            continue
        if node.op == "placeholder":
            if not is_tensor(node) or _sizes(node) not in output_sizes:
                shared.add(node)
        elif node.target == aten.sym_size.int or shared.issuperset(node.all_input_nodes):
            shared.add(node)
            if is_tensor(node) and not is_view(node):
                node.meta[HOIST] = True


def _sizes(node: Node) -> list[int]:
    return [size_hint(size) for size in value(node).shape]


PASSES = [
    Pass("undone_copies", Stage.LOWER, _drop_undone_copies),
    Pass("double_negations", Stage.LOWER, _drop_double_negations),
    Pass("shared_work", Stage.LOWER, _share_equal_work),
]
