"""Passes that save launches. Nothing fuses an Ascend graph further, so each operator that is left in it costs one."""

from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from rewriter.engine.edit import erase_unused, replace
from rewriter.engine.effects import Memory, reshapes_in_place, storages
from rewriter.engine.manager import Pass, Stage
from rewriter.engine.nodes import aten, axis_order, is_reshape, is_tensor, source_of, value
from rewriter.engine.prologue import HOIST, is_movable
from rewriter.engine.refusal import Refusal
from rewriter.engine.unit import Unit
from rewriter.torch_internals import is_ordinary, size_hint


class Uncopied(NamedTuple):
    source: Node
    order: list[int]  # the permutation of its axes that has the value that was asked about


def before_copy(node: Node) -> Uncopied | None:
    """Looks through a copy that changes only the layout and serves only `node`, and the permutations around it."""
    order, chain = list(range(value(node).dim())), []
    while len(node.users) == 1 and (axis_order(node) or node.target == aten.contiguous.default):
        order = [step[axis] for axis in order] if (step := axis_order(node)) else order
        chain.append(node)
        node = source_of(node)
    if not any(map(_copies, chain)) or Memory(node.graph).writes_to([node, *chain]):
        return None
    return Uncopied(node, order)


def _copies(node: Node) -> bool:
    return storages(node) != storages(source_of(node))


def _drop_undone_copies(unit: Unit) -> None:
    """The engine gives a replacement the old value's strides, and often the model's next line copies it back."""
    memory = Memory(unit.graph)
    for node in [] if reshapes_in_place(unit.graph) else list(unit.graph.nodes):
        if node.users and is_reshape(node) and _copies(node) and (made := before_copy(source_of(node))):
            # The result may become a view of the source, which only a write or the caller could tell.
            escaping = memory.of(unit.graph.output_node().all_input_nodes) | {Memory.INPUTS}
            if not (memory.writes_to([node]) or memory.of([made.source]) & escaping):
                _reshape_directly(node, made)


def _reshape_directly(node: Node, made: Uncopied) -> None:
    def reshaped(source: Tensor, *args: Any) -> Tensor:
        return node.target(source.permute(made.order), *args, **node.kwargs)  # type: ignore[operator]

    with suppress(Refusal):
        replace(node, reshaped, made.source, *node.args[1:])


def _drop_double_negations(unit: Unit) -> None:
    """A mask is turned into SDPA's where the model calls the vendor's attention, and then back again."""
    memory = Memory(unit.graph)
    for node in unit.graph.find_nodes(op="call_function", target=aten.bitwise_not.default):
        if (inner := source_of(node)).target == aten.bitwise_not.default:
            original = source_of(inner)
            is_private = not storages(node) & storages(unit.graph.output_node().args)
            if is_private and value(original).is_contiguous() and not memory.writes_to([node, inner, original]):
                node.replace_all_uses_with(original)
                erase_unused([node])


def _share_between_blocks(unit: Unit) -> None:
    """Marks what is made from a block's inputs alone, apart from those that one block hands to the next."""
    if not unit.is_repeated:
        return
    handed_on = [_sizes(node) for node in unit.graph.output_node().all_input_nodes if is_tensor(node)]
    shared: set[Node] = set()
    for node in unit.graph.nodes:
        if not is_movable(node) or (is_tensor(node) and not is_ordinary(value(node))):
            continue
        if node.op == "placeholder":
            if not is_tensor(node) or _sizes(node) not in handed_on:
                shared.add(node)
        elif node.target == aten.sym_size.int or shared.issuperset(node.all_input_nodes):
            shared.add(node)
            if is_tensor(node) and not storages(node) & storages(node.all_input_nodes):
                node.meta[HOIST] = True


def _sizes(node: Node) -> list[int]:
    return [size_hint(size) for size in value(node).shape]


PASSES = [
    Pass("undone_copies", Stage.LOWER, _drop_undone_copies),
    Pass("double_negations", Stage.LOWER, _drop_double_negations),
    Pass("shared_work", Stage.LOWER, _share_between_blocks),
]
