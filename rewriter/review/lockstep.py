"""Steps through a graph's original, recognized and lowered forms together, and compares them at each site.

After each site all three go on from the original's value, so a site is judged on the model's real
activations and by its own error alone. Only live values are held.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Interpreter, Node

from rewriter.engine.edit import ORIGIN
from rewriter.engine.effects import storages, written_by
from rewriter.engine.log import GraphLog, Lowered
from rewriter.review.accuracy import error
from rewriter.review.precision import HigherPrecision
from rewriter.torch_internals import pytree


class Errors(NamedTuple):
    """Each against the original in higher precision."""

    original: float
    rule: float  # the op's plain form
    kernel: float


def compare_sites(log: GraphLog, inputs: Sequence[Any]) -> Iterator[tuple[Lowered, Errors]]:
    assert log.graphs is not None
    modules = [log.graphs[stage] for stage in ("normalized", "fused", "lowered")]
    # A site that a larger op has taken in has no result of its own any more.
    shared = set.intersection(*({node.meta.get(ORIGIN) for node in module.graph.nodes} for module in modules))
    sites = [event for event in log.events if isinstance(event, Lowered) and event.nodes]
    by_result = {site.nodes[-1]: site for site in sites if site.nodes[-1] in shared}
    original, *others = (_Walker(module, inputs, by_result) for module in modules)
    original.keep_inputs_of_sites()
    for name in [node.name for node in modules[0].graph.nodes if node.name in by_result]:
        reference = original.run_to(name)
        exact = original.precisely(by_result[name], reference)
        errors = [error(reference, exact, reference)]
        for walker in others:
            errors.append(error(walker.run_to(name), exact, reference))
            walker.go_on_from(reference)
        yield by_result[name], Errors(*errors)


def private_inputs(module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Copies of the inputs that the graph writes to, so that it can be run more than once."""
    written = storages([written_by(node) for node in module.graph.nodes])
    placeholders = module.graph.find_nodes(op="placeholder")
    return [x.clone() if storages(node) & written else x for node, x in zip(placeholders, inputs, strict=True)]


class _Walker(Interpreter):
    def __init__(self, module: GraphModule, inputs: Sequence[Any], sites: dict[str, Lowered]) -> None:
        super().__init__(module)
        self.args_iter = iter(private_inputs(module, inputs))
        self._sites = sites
        self._nodes = {node.name: node for node in self.graph.nodes}
        self._pending = iter(self._nodes.values())
        self._last_use = {arg: node for node in self.graph.nodes for arg in node.all_input_nodes}
        self._current: Node | None = None

    def keep_inputs_of_sites(self) -> None:
        for name, site in self._sites.items():
            for arg in (arg for inner in site.nodes for arg in self._nodes[inner].all_input_nodes):
                if arg.name not in site.nodes:
                    self._last_use[arg] = max(self._last_use[arg], self._nodes[name])

    def run_to(self, origin: str) -> Any:
        for node in self._pending:
            for dead in [arg for arg in self.env if self._last_use.get(arg, arg) < node]:
                del self.env[dead]
            self.env[node], self._current = self.run_node(node), node
            if node.meta.get(ORIGIN) == origin:
                return self.env[node]
        raise AssertionError(f"{origin} is out of order")

    def go_on_from(self, reference: Any) -> None:
        assert self._current is not None
        self.env[self._current] = pytree.tree_map_only(torch.Tensor, torch.clone, reference)

    def precisely(self, site: Lowered, reference: Any) -> Any:
        """The site's nodes once more, from its inputs."""
        live, self.env = self.env, dict(self.env)
        try:
            with HigherPrecision(reference):
                for node in sorted({self._nodes[name] for name in site.nodes}):
                    self.env[node] = self.run_node(node)
            return self.env[node]
        finally:
            self.env = live
