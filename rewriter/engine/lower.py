"""Gives each op the first kernel that takes it, or else its plain form."""

from collections.abc import Sequence
from functools import partial

from torch.fx import Node

from rewriter.engine.edit import IN_AUTOCAST, SDPA_CHOICE, as_kernel, origins, replace
from rewriter.engine.kernel import PLAIN, Kernel
from rewriter.engine.log import Lowered, Rewritten
from rewriter.engine.manager import Pass, Stage
from rewriter.engine.nodes import arguments, source_of
from rewriter.engine.op import Op
from rewriter.engine.prologue import HOIST, once_per_step
from rewriter.engine.refusal import Refusal
from rewriter.engine.unit import Unit


def lowering(kernels: Sequence[Kernel]) -> Pass:
    return Pass("kernels", Stage.LOWER, partial(_lower, kernels))


def _lower(kernels: Sequence[Kernel], unit: Unit) -> None:
    _choose_kernels(kernels, unit)
    for marker in unit.graph.find_nodes(op="call_function", target=once_per_step.target):
        source_of(marker).meta[HOIST] = True
        marker.replace_all_uses_with(source_of(marker))
        unit.graph.erase_node(marker)


def _choose_kernels(kernels: Sequence[Kernel], unit: Unit) -> None:
    for node in list(unit.graph.nodes):
        candidates = [kernel for kernel in kernels if kernel.concerns(node)]
        if not node.users or not (candidates or Op.of(node)) or Op.of(node) is once_per_step:
            continue
        sites = sites_of(unit, node) or _note(unit, node, Lowered, candidates[0].op_name)
        if choice := node.meta.get(SDPA_CHOICE):
            candidates = [kernel.declining(Refusal(choice.reason)) for kernel in candidates]
        kernel = _choose(node, candidates, sites[0])
        for site in sites:
            site.kernel, site.approximation = (kernel.name, kernel.approximation) if kernel else (PLAIN, "")
            site.declined.pop(site.kernel, None)  # it may have declined a group that the site is in


def sites_of(unit: Unit, node: Node) -> list[Lowered]:
    """An op that the model calls itself becomes a site here. An ATen operator has none."""
    if not node.meta.get("sites") and (op := Op.of(node)):
        node.meta["sites"] = _note(unit, node, Rewritten, op.name)
    return node.meta.get("sites", [])


def _note(unit: Unit, node: Node, kind: type[Lowered], name: str) -> list[Lowered]:
    unit.log.events.append(site := kind(name, unit.place(node), nodes=origins([node])))
    return [site]


def _choose(node: Node, candidates: Sequence[Kernel], site: Lowered) -> Kernel | None:
    for kernel in candidates:
        try:
            with as_kernel(kernel.name, node):
                kernel.apply(node)
        except Exception as error:  # nothing has been changed yet, so the next kernel can have its turn
            site.declined.pop(kernel.name, None)  # its reason for a group that the site is in
            site.note_refusal(kernel.name, error)
        else:
            return kernel
    if (op := Op.of(node)) and not node.meta.get(IN_AUTOCAST):  # there the backend expands it
        replace(node, op.plain, *arguments(node).values())
    return None
