"""Moves work on a graph's inputs out of the graph: to keep it from the backend, and to do equal work only once.

Nothing that is made from an input outlives the call, since a write to a tensor cannot always be detected.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from rewriter._torch.tensors import SizeFunction, fake_mode, size_symbols, symbolically
from rewriter.ir.aliasing import Memory, is_pure, storages
from rewriter.ir.boundary import Boundary
from rewriter.ir.edit import IN_AUTOCAST, erase_unused
from rewriter.ir.nodes import aten, is_tensor, value
from rewriter.ops.collectives import is_collective
from rewriter.ops.op import Op

HOIST = "hoist"  # a pass sets this key in a node's `meta` to ask for the move
Work = Callable[..., Sequence[Tensor]]


@Op
def hoisted(x: Tensor) -> Tensor:
    """Marks a kernel's table or mask. If it is made from the graph's inputs alone, like sites share it."""
    return aten.alias(x)


@dataclass
class _Part:
    """The work on one set of inputs."""

    work: Work
    reads: Sequence[int]
    constants: Sequence[Tensor] | None = None  # its results, if it reads nothing

    def __call__(self, captured: Sequence[Any]) -> Sequence[Tensor]:
        if self.reads:
            return self.work(*[captured[i] for i in self.reads])
        if self.constants is None:
            self.constants = self.work()
        return self.constants

    def __reduce__(self) -> tuple[Any, ...]:
        return _Part, (self.work, self.reads)


@dataclass
class Prologue:
    """Maps the inputs that were captured to those that the graph takes now."""

    kept: Sequence[int]
    parts: Sequence[_Part]

    def inputs(self, captured: Sequence[Any]) -> list[Any]:
        return [*(captured[i] for i in self.kept), *(x for part in self.parts for x in part(captured))]

    def fake_inputs(self, fakes: Sequence[Any]) -> list[Any]:
        with symbolically(*fakes):
            made = [x for part in self.parts for x in part.work(*[fakes[i] for i in part.reads])]
        return [*(fakes[i] for i in self.kept), *map(_fresh, made)]


@dataclass
class Program:
    """What runs in a captured graph's place: its prologue, and then the compiled graph."""

    prologue: Prologue | None
    main: Callable[..., Any]
    boundary: Boundary | None = None  # if its tokens are split

    def __call__(self, *inputs: Any) -> Any:
        return self.boundary.emulate(self.on_shards, inputs) if self.boundary else self.on_shards(*inputs)

    def on_shards(self, *inputs: Any) -> Any:
        return self.main(*(self.prologue.inputs(inputs) if self.prologue else inputs))


def split_prologue(module: GraphModule) -> Prologue | None:
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    groups = _movable(graph)
    if not groups:
        return None
    parts = []
    prepared: dict[Node, Node] = {}  # the new placeholder for each node of the prologue
    moved: dict[Node, Node] = {}  # and for each node that leaves the graph
    for group in groups:
        copier = _Copier(graph)
        copies = {node: copier.copy(node) for node in group}
        for node, copy in copies.items():
            if copy not in prepared:
                with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                    prepared[copy] = graph.placeholder(f"prepared_{len(prepared)}")
                prepared[copy].meta["val"] = _fresh(value(node))
            moved[node] = prepared[copy]
        work = copier.function(list(dict.fromkeys(copies.values())))
        parts.append(_Part(work, [inputs.index(node) for node in copier.read]))
    for node, placeholder in moved.items():
        node.replace_all_uses_with(placeholder)
    erase_unused(moved)
    dropped = {inputs[i] for part in parts for i in part.reads if is_tensor(inputs[i]) and not inputs[i].users}
    kept = [i for i, node in enumerate(inputs) if node not in dropped]
    for node in dropped:
        graph.erase_node(node)
    module.recompile()
    return Prologue(kept, parts)


def _movable(graph: Graph) -> list[list[Node]]:
    """The marked nodes that can move and that the rest of the graph needs, grouped by the tensors that they read."""
    copier = _Copier(graph)
    groups: dict[frozenset[Node], list[Node]] = {}
    leaving: set[Node] = set()
    for node in reversed(graph.nodes):
        if is_pure(node) and leaving.issuperset(node.users):
            leaving.add(node)
        elif node.meta.get(HOIST) and (reads := copier.reads(node)) is not None:
            leaving.add(node)
            groups.setdefault(reads, []).insert(0, node)
    return list(reversed(groups.values()))


class _Copier:
    """Builds the prologue's graph. Equal nodes become one, and sizes are worked out from the size inputs."""

    def __init__(self, source: Graph) -> None:
        inputs = source.find_nodes(op="placeholder")
        self.read: list[Node] = []
        self._symbols = {str(value(node)): node for node in inputs if isinstance(value(node), SymInt)}
        self._graph = Graph()
        self._copies: dict[Node, Node] = {}
        self._by_text: dict[str, Node] = {}

    def reads(self, root: Node) -> frozenset[Node] | None:
        """The input tensors that `root` is made from, or else its sizes. None if it has to stay in the graph."""
        seen, pending = set(), [root]
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += self._sizes(node) or node.all_input_nodes
        is_returned = storages(root) & storages(root.graph.output_node().args)
        is_an_input = root.op == "placeholder"
        if is_an_input or is_returned or not all(map(is_movable, seen)) or Memory(root.graph).writes_to(seen):
            return None
        inputs = frozenset(node for node in seen if node.op == "placeholder")
        return frozenset(filter(is_tensor, inputs)) or inputs

    def copy(self, node: Node) -> Node:
        if node not in self._copies:
            self._copies[node] = self._input(node) if node.op == "placeholder" else self._call(node)
        return self._copies[node]

    def function(self, outputs: Sequence[Node]) -> Work:
        self._graph.output(tuple(outputs))
        self._graph.eliminate_dead_code()
        return GraphModule(torch.nn.Module(), self._graph).forward

    def _input(self, node: Node) -> Node:
        self.read.append(node)
        return self._graph.placeholder(node.name)

    def _call(self, node: Node) -> Node:
        if sizes := self._sizes(node):
            new = self._graph.call_function(SizeFunction(value(node)), tuple(map(self.copy, sizes)))
            return self._by_text.setdefault(str(value(node)), new)
        new = self._graph.node_copy(node, self.copy)
        return self._by_text.setdefault(f"{new.target}{new.args}{new.kwargs}", new)

    def _sizes(self, node: Node) -> list[Node]:
        """The size inputs that a `size` call follows from, so that it needs no tensor."""
        if node.target != aten.sym_size.int or not isinstance(value(node), SymInt):
            return []
        symbols = size_symbols(value(node))
        return [self._symbols[name] for name in symbols] if set(symbols) <= set(self._symbols) else []


def is_movable(node: Node) -> bool:
    if node.op == "placeholder":
        return not node.meta["is_weight"]
    if is_collective(node):
        return False
    return is_pure(node) and not node.meta.get(IN_AUTOCAST) and not has_free_unbacked_symbols(value(node))


def _fresh(fake: Tensor) -> Tensor:
    with fake_mode([fake]):
        return fake.new_empty_strided(fake.shape, fake.stride())
