"""Moves work on a graph's inputs out of the graph, to run before the backend's code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from rewriter.engine.edit import erase_unused
from rewriter.engine.effects import Memory, is_pure
from rewriter.engine.nodes import is_tensor, value
from rewriter.torch_internals import fake_mode

HOIST = "hoist"  # a pass sets this key in a node's `meta` to ask for the move


@dataclass
class Prologue:
    """Maps the inputs that were captured to those that the graph takes now."""

    kept: Sequence[int]
    prepare: Callable[..., Sequence[Any]]
    reads: Sequence[int]
    examples: Sequence[Any]

    def inputs(self, captured: Sequence[Any]) -> list[Any]:
        return [*(captured[i] for i in self.kept), *self.prepare(*(captured[i] for i in self.reads))]

    def example_inputs(self, captured: Sequence[Any]) -> list[Any]:
        return [*(captured[i] for i in self.kept), *self.examples]


def split_prologue(module: GraphModule) -> Prologue | None:
    graph = module.graph
    hoisted = [node for node in graph.nodes if node.meta.get(HOIST) and _can_move(node)]
    if not hoisted:
        return None
    inputs = graph.find_nodes(op="placeholder")
    needed = _ancestors(hoisted)
    prepare = extract(sorted(needed - set(inputs)), [node for node in inputs if node in needed], hoisted)
    examples = [_fresh(value(node)) for node in hoisted]
    for index, (node, example) in enumerate(zip(hoisted, examples, strict=True)):
        with graph.inserting_after(max(graph.find_nodes(op="placeholder"))):
            prepared = graph.placeholder(f"prepared_{index}")
        prepared.meta["val"] = example
        node.replace_all_uses_with(prepared)
    erase_unused(hoisted)
    dropped = {node for node in inputs if node in needed and is_tensor(node) and not node.users}
    kept = [i for i, node in enumerate(inputs) if node not in dropped]
    reads = [i for i, node in enumerate(inputs) if node in needed]
    for node in dropped:
        graph.erase_node(node)
    module.recompile()
    return Prologue(kept, prepare.forward, reads, examples)


def extract(nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]) -> GraphModule:
    """A copy of `nodes` as a function from `inputs` to a tuple of `outputs`."""
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return GraphModule(torch.nn.Module(), graph)


def _ancestors(nodes: Sequence[Node]) -> set[Node]:
    seen, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += node.all_input_nodes
    return seen


def _can_move(node: Node) -> bool:
    needed = _ancestors([node])
    return all(n.op == "placeholder" or is_pure(n) for n in needed) and not Memory(node.graph).writes_to(needed)


def _fresh(fake: torch.Tensor) -> torch.Tensor:
    with fake_mode([fake]):
        return fake.new_empty_strided(fake.shape, fake.stride())
