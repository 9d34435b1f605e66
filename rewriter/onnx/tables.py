"""What is known of a graph's tables before it runs: their values, or at least which of their entries are equal."""

import math
import operator
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_arg

from rewriter._torch import OpOverload, pytree
from rewriter._torch.tensors import size_hint
from rewriter.ir.aliasing import is_pure, storages
from rewriter.ir.edit import erase_unused
from rewriter.ir.nodes import aten, is_conversion, is_reshape, is_tensor, source_of, value
from rewriter.onnx.call import unique_name
from rewriter.onnx.capture import CapturedGraph, written_memory

_MOVES = {
    aten.cat.default,
    aten.expand.default,
    aten.permute.default,
    aten.repeat.default,
    aten.repeat_interleave.self_int,
    aten.select.int,
    aten.slice.Tensor,
    aten.stack.default,
    aten.transpose.int,
}
_DEPTH = 16  # how far back to look for the place where a table's channels were doubled


class Tables:
    """Constant propagation and value numbering. A parameter counts as no constant."""

    def __init__(self, captured: CapturedGraph) -> None:
        self._written = written_memory(captured.module.graph)
        self._values: dict[Node, Any] = {
            node: tensor
            for node, tensor in captured.tensors.items()
            if node not in captured.inputs and not isinstance(tensor, nn.Parameter)
        }
        self.constants = dict.fromkeys(self._values)  # in the graph's order
        for node in captured.module.graph.nodes:
            if self._is_repeatable(node) and all(arg in self.constants for arg in node.all_input_nodes):
                self.constants[node] = None

    def _is_repeatable(self, node: Node) -> bool:
        is_aten = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
        is_known = is_aten or node.target is operator.getitem
        return is_known and is_pure(node) and not storages(node) & self._written

    def evaluate(self, node: Node) -> Any:
        pending = [node]
        while pending:
            if unknown := [arg for arg in pending[-1].all_input_nodes if arg not in self._values]:
                pending += unknown
            elif (ready := pending.pop()) not in self._values:
                self._values[ready] = _call(ready, self._values)
        return self._values[node]

    def value_numbers(self, table: Node) -> Tensor:
        """A tensor of the table's shape. Where two numbers are equal, so are the table's entries on every call."""
        known: dict[Node, Tensor] = {}
        ranges = count(step=1 << 40)

        def number(node: Node, depth: int) -> Tensor:
            if node not in known:
                known[node] = derive(node, depth)
            return known[node]

        def derive(node: Node, depth: int) -> Tensor:
            fake, sources = value(node), node.all_input_nodes
            if node in self.constants and fake.is_floating_point() and not fake.is_meta:
                return self.evaluate(node).cpu().double().unique(return_inverse=True)[1] + next(ranges)
            if depth and self._is_repeatable(node):
                if node.target in _MOVES or is_reshape(node):
                    sizes = {arg: size_hint(value(arg)) for arg in sources if not is_tensor(arg)}
                    operands = {arg: number(arg, depth - 1).contiguous() for arg in sources if is_tensor(arg)}
                    return _call(node, sizes | operands)
                if is_conversion(node) or (
                    len(sources) == 1 and torch.Tag.pointwise in getattr(node.target, "tags", ())
                ):
                    return number(source_of(node), depth - 1).unique(return_inverse=True)[1] + next(ranges)
            shape = list(map(size_hint, fake.shape))
            return torch.arange(math.prod(shape), device="cpu").view(shape) + next(ranges)

        return number(table, _DEPTH)


def fold_complex_tables(captured: CapturedGraph) -> None:
    """Works out, once for all the blocks that share them, the constants that are made from complex numbers."""
    tables, graph = Tables(captured), captured.module.graph
    derived: dict[Node, None] = {}
    first: dict[str, Node] = {}
    for node in tables.constants:
        is_complex = any(isinstance(x, Tensor) and x.is_complex() for x in pytree.tree_leaves(value(node)))
        if is_complex or any(arg in derived for arg in node.all_input_nodes):
            twin = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
            derived[twin] = None
            if twin is not node:
                node.replace_all_uses_with(twin)
                graph.erase_node(node)
    computed = [node for node in derived if node.op != "placeholder" and is_tensor(node)]
    results = {node: tables.evaluate(node) for node in computed if any(user not in derived for user in node.users)}
    for node, tensor in results.items():
        with graph.inserting_before():
            table = graph.placeholder(f"folded_{node.name}")
        table.meta["val"] = value(node)
        captured.names[table], captured.tensors[table] = (
            unique_name("table", captured.names.values()),
            tensor.resolve_conj(),
        )
        node.replace_all_uses_with(table)
    erase_unused(derived)


def _call(node: Node, values: dict[Node, Any]) -> Any:
    assert callable(node.target)
    return node.target(*map_arg(node.args, values.__getitem__), **map_arg(node.kwargs, values.__getitem__))
