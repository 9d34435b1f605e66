"""Gives each op the first kernel that takes it, or else its plain form. Either may hold further ops, which follow."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from torch.fx import Node

from rewriter.engine.edit import KERNEL, SDPA_CHOICE, SITES, WITHIN, marking, origins, replace
from rewriter.engine.kernel import Kernel
from rewriter.engine.nodes import arguments, source_of
from rewriter.engine.prologue import HOIST, once_per_step
from rewriter.engine.refusal import Missing, Refusal
from rewriter.engine.stages import Pass, Stage
from rewriter.engine.unit import Unit
from rewriter.errors import summary
from rewriter.ops.op import Op
from rewriter.plan.graph import BROKEN, PLAIN, Site


def lowering(kernels: Sequence[Kernel], chosen: Mapping[str, str]) -> Pass:
    """`chosen` has the names of the kernels that the user chose, by op."""
    return Pass("kernels", Stage.LOWER, partial(_lower, kernels, chosen))


def _lower(kernels: Sequence[Kernel], chosen: Mapping[str, str], unit: Unit) -> None:
    seen: set[Node] = set()
    while fresh := [node for node in unit.graph.nodes if node not in seen]:
        seen.update(fresh)
        for node in fresh:
            op, candidates = Op.of(node), [kernel for kernel in kernels if kernel.concerns(node)]
            if not node.users or not (op or candidates) or op is once_per_step:
                continue
            name = op.name if op else candidates[0].op_name
            if node.meta.get(WITHIN):
                _lower_inner(unit, node, name, candidates, chosen)
            elif sites := sites_of(unit, node):
                _choose(node, candidates, sites)
            else:
                unit.plan.other_sites.append(site := Site(name, unit.place(node), origins([node])))
                _choose(node, candidates, [site])
    for marker in unit.graph.find_nodes(op="call_function", target=once_per_step.target):
        source_of(marker).meta[HOIST] = True
        marker.replace_all_uses_with(source_of(marker))
        unit.graph.erase_node(marker)


def _lower_inner(unit: Unit, node: Node, op: str, candidates: Sequence[Kernel], chosen: Mapping[str, str]) -> None:
    """An op inside another's kernel or plain form. It is listed only where the outer site does not tell its story."""
    within = node.meta[WITHIN]
    outer, site = within[-1], Site(op, within[-1].place)
    choice = None if op in chosen else chosen.get(outer.op)  # a choice for the outer op holds inside it too
    if choice == PLAIN or any(other.op == op for other in within):  # the second keeps a kernel from meeting itself
        candidates = []
    first = [kernel.chosen() for kernel in candidates if kernel.name == choice]
    _choose(node, [*first, *(kernel for kernel in candidates if kernel.name != choice)], [site])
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


def _choose(node: Node, candidates: Sequence[Kernel], sites: Sequence[Site]) -> None:
    if choice := node.meta.get(SDPA_CHOICE):
        candidates = [kernel.declining(Refusal(choice.reason)) for kernel in candidates]

    def apply(kernel: Kernel) -> None:
        sites[0].declined.pop(kernel.name, None)  # its reason for a group that the site is in
        kernel.apply(node)

    kernel = first_that_takes(candidates, apply, node, sites[0], sites[:1])
    if not kernel and (op := Op.of(node)):
        with marking(node, _inside(node, sites[0])), suppress(Refusal):  # in an autocast block, the backend expands it
            replace(node, op.plain, *arguments(node).values())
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
    return None


def _inside(node: Node, site: Site) -> dict[str, tuple[Site, ...]]:
    return {WITHIN: (*(node.meta.get(WITHIN) or ()), site)}


def assign(kernel: Kernel | None, sites: Sequence[Site]) -> None:
    for site in sites:
        site.kernel, site.approximation = (kernel.name, kernel.approximation) if kernel else (PLAIN, "")
        site.declined.pop(site.kernel, None)  # it may have declined a group that the site is in
