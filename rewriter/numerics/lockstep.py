"""Steps through a graph's original, recognized and lowered forms together, and compares them at each site.

After each site all three go on from the original's value, so a site is judged on the model's real
activations and by its own error alone. Only live values are held.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Interpreter, Node

from rewriter._torch import pytree
from rewriter.ir.aliasing import written_inputs
from rewriter.ir.edit import ORIGIN
from rewriter.numerics.snapshot import private_inputs
from rewriter.numerics.tolerance import TOLERANCE, error
from rewriter.numerics.widening import higher_precision
from rewriter.plan.graph import Group, Plan, Site


class Errors(NamedTuple):
    """Each against the original in higher precision."""

    original: float
    rule: float  # the op's plain form
    kernel: float


def compare_sites(
    plan: Plan, snapshots: Mapping[str, GraphModule], inputs: Sequence[Any]
) -> Iterator[tuple[Site, Errors]]:
    """The members of a fused group have one kernel, so each gets the group's errors, unless its own rule is wrong."""
    modules = [snapshots[stage] for stage in ("normalized", "fused", "lowered")]
    # A site that a larger op has taken in has no result of its own any more.
    _, in_recognized, in_lowered = ({node.meta.get(ORIGIN) for node in module.graph.nodes} for module in modules)
    groups = {g.nodes[-1]: g for g in plan.fusions if g.nodes and {g.nodes[-1], *g.results} <= in_lowered}
    members = {plan.matches[index] for group in groups.values() for index in group.members}
    sites = {
        site.nodes[-1]: site
        for site in (*plan.matches, *plan.other_sites)
        if site.nodes and site.nodes[-1] in in_recognized and (site.nodes[-1] in in_lowered or site in members)
    }
    original, recognized, lowered = (_Walker(module, inputs) for module in modules)
    original.keep_values_of([*sites.values(), *groups.values()])
    waiting: dict[Site, Errors] = {}
    for name in [node.name for node in modules[0].graph.nodes if node.name in sites or node.name in groups]:
        reference = original.run_to(name)
        if site := sites.get(name):
            references, exact = {name: reference}, original.precisely(site, [name], reference)
            own = error([reference], exact, [reference]), error(recognized.swap(references), exact, [reference])
            if site in members:
                waiting[site] = Errors(*own, own[1])
            else:
                yield site, Errors(*own, error(lowered.swap(references), exact, [reference]))
        if group := groups.get(name):
            first, worst = _compare_group(group, original, lowered, reference)
            for site in (plan.matches[index] for index in group.members):
                if alone := waiting.pop(site, None):
                    is_sound = TOLERANCE.allows(alone.rule, alone.original)
                    yield site, Errors(first, alone.rule, worst) if is_sound else alone


def _compare_group(group: Group, original: "_Walker", lowered: "_Walker", reference: Any) -> tuple[float, float]:
    """The original's error and the kernel's, for the result where the kernel does worst."""
    references = original.values(group.results)
    results = zip(
        references.values(), lowered.swap(references), original.precisely(group, group.results, reference), strict=True
    )
    errors = [(error(old, exact, old), error(new, exact, old)) for old, new, exact in results]
    return max(errors, key=lambda pair: (not TOLERANCE.allows(pair[1], pair[0]), pair[1]))


class _Walker(Interpreter):
    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        super().__init__(module)
        self.args_iter = iter(private_inputs(inputs, written_inputs(module.graph)))
        self._nodes = {node.name: node for node in self.graph.nodes}
        self._pending = iter(self._nodes.values())
        self._last_use = {arg: node for node in self.graph.nodes for arg in node.all_input_nodes}

    def keep_values_of(self, sites: Sequence[Site]) -> None:
        """A site's inputs and results stay until its last node has run."""
        for site in sites:
            inputs = {arg.name for inner in site.nodes for arg in self._nodes[inner].all_input_nodes} - set(site.nodes)
            for node in map(self._nodes.__getitem__, [*inputs, *getattr(site, "results", ())]):
                self._last_use[node] = max(self._last_use.get(node, node), self._nodes[site.nodes[-1]])

    def _next_of(self, origins: Collection[str]) -> Node:
        for node in self._pending:
            for dead in [arg for arg in self.env if self._last_use.get(arg, arg) < node]:
                del self.env[dead]
            self.env[node] = self.run_node(node)
            if node.meta.get(ORIGIN) in origins:
                return node
        raise AssertionError(f"{', '.join(origins)} is out of order")

    def run_to(self, origin: str) -> Any:
        return self.env[self._next_of([origin])]

    def values(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: self.env[self._nodes[name]] for name in names}

    def swap(self, references: Mapping[str, Any]) -> list[Any]:
        """Runs on until it has its own value for each of the references, and goes on from those instead."""
        own: dict[str, Any] = {}
        while len(own) < len(references):
            node = self._next_of(references)
            own[node.meta[ORIGIN]] = self.env[node]
            self.env[node] = pytree.tree_map_only(torch.Tensor, torch.clone, references[node.meta[ORIGIN]])
        return [own[origin] for origin in references]

    def precisely(self, site: Site, results: Sequence[str], reference: Any) -> list[Any]:
        """The site's nodes once more, from its inputs."""
        live, self.env = self.env, dict(self.env)
        try:
            with higher_precision(reference):
                for node in sorted({self._nodes[name] for name in site.nodes}):
                    self.env[node] = self.run_node(node)
            return list(self.values(results).values())
        finally:
            self.env = live
