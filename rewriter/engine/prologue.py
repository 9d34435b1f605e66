"""Moves work on a graph's inputs out of the graph: to keep it from the backend, and to do it once per step."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, GraphModule, Node

from rewriter.engine.edit import IN_AUTOCAST, erase_unused
from rewriter.engine.effects import Memory, is_pure, storages
from rewriter.engine.nodes import aten, is_tensor, value
from rewriter.engine.op import Op
from rewriter.torch_internals import fake_mode, size_function, size_symbols, version

HOIST = "hoist"  # a pass sets this key in a node's `meta` to ask for the move


@Op
def once_per_step(x: Tensor) -> Tensor:
    """Marks a kernel's table or mask. If it is made from the block's inputs alone, like blocks share it."""
    return aten.alias(x)


@dataclass
class _Prepared:
    key: Hashable
    inputs: Sequence[Any]  # kept alive, so that their addresses stay theirs
    outputs: Sequence[Tensor]
    callers: set[int] = field(default_factory=set)


@dataclass
class Prologue:
    """Maps the inputs that were captured to those that the graph takes now."""

    kept: Sequence[int]
    prepare: Callable[..., Sequence[Tensor]]
    reads: Sequence[int]
    examples: Sequence[Tensor]
    last: _Prepared | None = None

    def inputs(self, captured: Sequence[Any], caller: int) -> list[Any]:
        """A caller that comes again starts a new step, so nothing outlives a step, whatever wrote to the inputs."""
        read = [captured[i] for i in self.reads]
        key, last = tuple(map(_identity, read)), self.last
        if last is None or last.key != key or caller in last.callers:
            last = self.last = _Prepared(key, read, self.prepare(*read))
        last.callers.add(caller)
        return [*(captured[i] for i in self.kept), *last.outputs]

    def example_inputs(self, captured: Sequence[Any]) -> list[Any]:
        return [*(captured[i] for i in self.kept), *self.examples]


def _identity(x: Any) -> Hashable:
    if not isinstance(x, Tensor):
        return x
    # Inference tensors do not count their writes, so they are never taken to be unchanged.
    return object() if x.is_inference() else (x.data_ptr(), x.shape, x.stride(), version(x))


def split_prologue(module: GraphModule) -> Prologue | None:
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    copier = _Copier(inputs)
    hoisted = [node for node in graph.nodes if node.meta.get(HOIST) and copier.can_copy(node)]
    if not hoisted:
        return None
    prepared: dict[Node, Node] = {}
    for node in hoisted:
        if (copy := copier.copy(node)) not in prepared:
            with graph.inserting_after([*inputs, *prepared.values()][-1]):
                prepared[copy] = graph.placeholder(f"prepared_{len(prepared)}")
            prepared[copy].meta["val"] = _fresh(value(node))
    for node in hoisted:
        node.replace_all_uses_with(prepared[copier.copy(node)])
    erase_unused(hoisted)
    dropped = {node for node in copier.read if is_tensor(node) and not node.users}
    kept = [i for i, node in enumerate(inputs) if node not in dropped]
    reads = [inputs.index(node) for node in copier.read]
    for node in dropped:
        graph.erase_node(node)
    module.recompile()
    return Prologue(kept, copier.function(list(prepared)), reads, value(list(prepared.values())))


class _Copier:
    """Builds the prologue's graph. Equal nodes become one, and sizes are worked out from the size inputs."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        self.read: list[Node] = []
        self._symbols = {str(value(node)): node for node in inputs if isinstance(value(node), SymInt)}
        self._graph = Graph()
        self._copies: dict[Node, Node] = {}
        self._by_text: dict[str, Node] = {}

    def can_copy(self, root: Node) -> bool:
        seen, pending = set(), [root]
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += self._sizes(node) or node.all_input_nodes
        is_returned = storages(root) & storages(root.graph.output_node().args)
        is_movable = all(map(_is_movable, seen))
        is_an_input = root.op == "placeholder"
        return is_movable and not (is_an_input or is_returned or Memory(root.graph).writes_to(seen))

    def copy(self, node: Node) -> Node:
        if node not in self._copies:
            self._copies[node] = self._input(node) if node.op == "placeholder" else self._call(node)
        return self._copies[node]

    def function(self, outputs: Sequence[Node]) -> Callable[..., Sequence[Tensor]]:
        self._graph.output(tuple(outputs))
        self._graph.eliminate_dead_code()
        return GraphModule(torch.nn.Module(), self._graph).forward

    def _input(self, node: Node) -> Node:
        self.read.append(node)
        return self._graph.placeholder(node.name)

    def _call(self, node: Node) -> Node:
        if sizes := self._sizes(node):
            new = self._graph.call_function(size_function(value(node)), tuple(map(self.copy, sizes)))
            return self._by_text.setdefault(str(value(node)), new)
        new = self._graph.node_copy(node, self.copy)
        return self._by_text.setdefault(f"{new.target}{new.args}{new.kwargs}", new)

    def _sizes(self, node: Node) -> list[Node]:
        """The size inputs that a `size` call follows from, so that it needs no tensor."""
        if node.target != aten.sym_size.int or not isinstance(value(node), SymInt):
            return []
        symbols = size_symbols(value(node))
        return [self._symbols[name] for name in symbols] if set(symbols) <= set(self._symbols) else []


def _is_movable(node: Node) -> bool:
    if node.op == "placeholder":
        return not node.meta["is_weight"]
    return is_pure(node) and not node.meta.get(IN_AUTOCAST)


def _fresh(fake: Tensor) -> Tensor:
    with fake_mode([fake]):
        return fake.new_empty_strided(fake.shape, fake.stride())
