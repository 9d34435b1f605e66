"""Gives each op the first kernel that takes it, or else its plain form. Either may hold further ops, which follow."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from torch.fx import Node

from rewriter.ir.edit import SDPA_CHOICE, SITES, WITHIN, marking, origins, replace
from rewriter.ir.kernel import Kernel
from rewriter.ir.nodes import arguments, source_of, value
from rewriter.ir.offer import Offer, assign, first_that_takes, inside, sites_of
from rewriter.ir.passes import Pass, Stage
from rewriter.ir.prologue import HOIST, hoisted
from rewriter.ir.refusal import Refusal
from rewriter.ir.unit import Unit
from rewriter.ops.op import Op
from rewriter.plan.graph import PLAIN, Site


def lowering(offer: Offer) -> Pass:
    return Pass("kernels", Stage.LOWER, partial(_lower, offer), "Gives each op its kernel, or else its plain form.")


def _lower(offer: Offer, unit: Unit) -> None:
    # In a preview without the platform's packages, a fusion's members are still in the graph. They have their kernel.
    fused = {unit.plan.matches[member] for group in unit.plan.fusions for member in group.members}
    seen = {node for node in unit.graph.nodes if fused.intersection(node.meta.get(SITES, ()))}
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


def _choose(offer: Offer, node: Node, candidates: Sequence[Kernel], choice: str | None, sites: Sequence[Site]) -> None:
    candidates = offer.ranked(sites[0], value(list(arguments(node).values())), candidates, choice)
    if of_the_model := node.meta.get(SDPA_CHOICE):
        candidates = [kernel.declining(Refusal(of_the_model.reason)) for kernel in candidates]

    def apply(kernel: Kernel) -> None:
        sites[0].declined.pop(kernel.name, None)  # its reason for a group that the site is in
        kernel.apply(node)

    kernel = first_that_takes(candidates, apply, node, sites[0], sites[:1])
    if not kernel and (op := Op.of(node)):
        with marking(node, inside(node, sites[0])), suppress(Refusal):  # in an autocast block, the backend expands it
            replace(node, op.plain, *arguments(node).values())
    elif not kernel:  # ATen's own operator is its own plain form
        node.meta.update(inside(node, sites[0]))
    assign(kernel, sites)
