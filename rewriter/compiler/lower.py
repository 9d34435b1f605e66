"""Gives each op the first kernel that takes it, or else its plain form. Either may hold further ops, which follow."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.fx import Node

from rewriter.errors import summary
from rewriter.ir.edit import KERNEL, SDPA_CHOICE, SITES, WITHIN, marking, origins, replace
from rewriter.ir.kernel import Kernel
from rewriter.ir.nodes import arguments, source_of, value
from rewriter.ir.passes import Pass, Stage
from rewriter.ir.prologue import HOIST, hoisted
from rewriter.ir.refusal import Missing, NoGain, Refusal
from rewriter.ir.unit import Unit
from rewriter.ops.op import Op
from rewriter.plan.graph import BROKEN, PLAIN, Site

# Gets a site, its operands as fakes and the kernels for it. Returns those to try, in order.
Rank = Callable[[Site, Sequence[Any], Sequence[Kernel]], Sequence[Kernel]]


def as_offered(site: Site, operands: Sequence[Any], kernels: Sequence[Kernel]) -> Sequence[Kernel]:
    return kernels


@dataclass(frozen=True)
class Offer:
    kernels: Sequence[Kernel]
    chosen: Mapping[str, str] = field(default_factory=dict)  # the names of those that the user chose, by op
    rank: Rank = as_offered

    def ranked(
        self, site: Site, operands: Sequence[Any], kernels: Sequence[Kernel], choice: str | None
    ) -> list[Kernel]:
        """What the user chose comes first, whatever the ranking says."""
        first = [kernel.chosen() for kernel in kernels if kernel.name == choice]
        return [*first, *self.rank(site, operands, [kernel for kernel in kernels if kernel.name != choice])]


def lowering(offer: Offer) -> Pass:
    return Pass("kernels", Stage.LOWER, partial(_lower, offer))


def _lower(offer: Offer, unit: Unit) -> None:
    seen: set[Node] = set()
    while fresh := [node for node in unit.graph.nodes if node not in seen]:
        seen.update(fresh)
        for node in fresh:
            op, candidates = Op.of(node), [kernel for kernel in offer.kernels if kernel.concerns(node)]
            if not node.users or not (op or candidates) or op is hoisted:
                continue
            name = op.name if op else candidates[0].op_name
            if node.meta.get(WITHIN):
                _lower_inner(offer, unit, node, name, candidates)
                continue
            if not (sites := sites_of(unit, node)):
                unit.plan.other_sites += (sites := [Site(name, unit.place(node), origins([node]))])
            _choose(offer, node, candidates, offer.chosen.get(name), sites)
            for part in sites[1:]:
                if (choice := offer.chosen.get(part.op, PLAIN)) not in (PLAIN, part.kernel):
                    part.declined[choice] = f"the site is a part of a {name}; disable that op to run it alone"
    for marker in unit.graph.find_nodes(op="call_function", target=hoisted.target):
        source_of(marker).meta[HOIST] = True
        marker.replace_all_uses_with(source_of(marker))
        unit.graph.erase_node(marker)


def _lower_inner(offer: Offer, unit: Unit, node: Node, op: str, candidates: Sequence[Kernel]) -> None:
    """An op inside another's kernel or plain form. It is listed only where the outer site does not tell its story."""
    within = node.meta[WITHIN]
    outer, site = within[-1], Site(op, within[-1].place)
    choice = offer.chosen.get(op, offer.chosen.get(outer.op))  # a choice for the outer op holds inside it too
    if choice == PLAIN or any(other.op == op for other in within):  # the second keeps a kernel from meeting itself
        candidates = []
    _choose(offer, node, candidates, choice, [site])
    is_told = (site.kernel, site.approximation) == (outer.kernel, outer.approximation)
    if candidates and not (is_told and site.declined.keys() <= outer.declined.keys()):
        unit.plan.other_sites.append(site)
    for other in within if site.kernel not in (PLAIN, outer.kernel) else ():
        other.inner_kernels.append(site.kernel)


def sites_of(unit: Unit, node: Node) -> list[Site]:
    """An op that the model calls itself becomes a match here. An ATen operator is none."""
    if not node.meta.get(SITES) and (op := Op.of(node)):
        node.meta[SITES] = [Site(op.name, unit.place(node), origins([node]))]
        unit.plan.matches += node.meta[SITES]
    return node.meta.get(SITES, [])


def _choose(offer: Offer, node: Node, candidates: Sequence[Kernel], choice: str | None, sites: Sequence[Site]) -> None:
    candidates = offer.ranked(sites[0], value(list(arguments(node).values())), candidates, choice)
    if of_the_model := node.meta.get(SDPA_CHOICE):
        candidates = [kernel.declining(Refusal(of_the_model.reason)) for kernel in candidates]

    def apply(kernel: Kernel) -> None:
        sites[0].declined.pop(kernel.name, None)  # its reason for a group that the site is in
        kernel.apply(node)

    kernel = first_that_takes(candidates, apply, node, sites[0], sites[:1])
    if not kernel and (op := Op.of(node)):
        with marking(node, _inside(node, sites[0])), suppress(Refusal):  # in an autocast block, the backend expands it
            replace(node, op.plain, *arguments(node).values())
    elif not kernel:  # ATen's own operator is its own plain form
        node.meta.update(_inside(node, sites[0]))
    assign(kernel, sites)


def first_that_takes(
    kernels: Sequence[Kernel], apply: Callable[[Kernel], None], node: Node, site: Site, told: Sequence[Site]
) -> Kernel | None:
    """`apply` replaces the site's node, or raises with the graph as it was. The sites in `told` get each reason."""
    for kernel in kernels:
        try:
            with marking(node, {KERNEL: kernel.name, **_inside(node, site)}):
                apply(kernel)
            return kernel
        except Exception as error:
            reason = error.reason if isinstance(error, Refusal) else f"{BROKEN}: {summary(error)}"
            for each in told:
                each.declined.setdefault(kernel.name, reason)
                each.unusable += [kernel.name] * (isinstance(error, Missing) or not isinstance(error, Refusal))
                if isinstance(error, NoGain):
                    names = [kernel.name] if each is site else [kernel.name, site.op]
                    each.passed_over = list(dict.fromkeys([*each.passed_over, *names]))
    return None


def _inside(node: Node, site: Site) -> dict[str, tuple[Site, ...]]:
    return {WITHIN: (*(node.meta.get(WITHIN) or ()), site)}


def assign(kernel: Kernel | None, sites: Sequence[Site]) -> None:
    for site in sites:
        site.kernel, site.approximation = (kernel.name, kernel.approximation) if kernel else (PLAIN, "")
        site.declined.pop(site.kernel, None)  # it may have declined a group that the site is in
