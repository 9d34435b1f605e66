"""Masks and indices made under `vmap`, as flex attention's are. They become plain operators on whole tensors."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx

from rewriter._torch.dynamo import vmap_step
from rewriter._torch.operators import ENTER_AUTOCAST, EXIT_AUTOCAST
from rewriter._torch.tensors import symbolically

_FAKE = "example_value"


class Span(NamedTuple):
    """The nodes from the start of an outermost `vmap` to its end."""

    nodes: list[Node]
    inputs: list[Node]
    results: list[Node]

    def traced(self, captured: GraphModule) -> GraphModule:
        """Below the dispatcher, where nothing is left of the transform."""

        def run(*given: Any) -> list[Any]:
            interpreter = Interpreter(captured)
            interpreter.env = dict(zip(self.inputs, given, strict=True))
            for node in self.nodes:
                interpreter.env[node] = interpreter.run_node(node)
            return [interpreter.env[node] for node in self.results]

        with symbolically():
            return make_fx(run)(*(_alike(node.meta[_FAKE]) for node in self.inputs))


def _alike(x: Any) -> Any:
    """Dynamo's fakes are of another mode than a backend's."""
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) if torch.is_tensor(x) else x


def mask_spans(captured: GraphModule) -> Iterator[Span]:
    depth, autocasts, nodes = 0, 0, list[Node]()
    for node in captured.graph.nodes:
        autocasts += (node.target is ENTER_AUTOCAST) - (node.target is EXIT_AUTOCAST)
        if depth or vmap_step(node.target):
            nodes.append(node)
        depth += vmap_step(node.target)
        if nodes and not depth:
            inside = set(nodes)
            inputs = list(dict.fromkeys(x for each in nodes for x in each.all_input_nodes if x not in inside))
            results = [x for x in nodes if not inside.issuperset(x.users)]
            if not autocasts and all(_FAKE in x.meta for x in inputs) and all(map(_is_discrete, results)):
                yield Span(nodes, inputs, results)
            nodes = []


def _is_discrete(node: Node) -> bool:
    x = node.meta.get(_FAKE)
    return not (x.is_floating_point() or x.is_complex()) if isinstance(x, torch.Tensor) else isinstance(x, torch.SymInt)
