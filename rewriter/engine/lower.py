"""Gives each op the first kernel that takes it, or else its plain form."""

from collections.abc import Sequence
from functools import partial

from torch.fx import Node

from rewriter.engine.edit import IN_AUTOCAST, ORIGIN, replace
from rewriter.engine.kernel import PLAIN, Kernel
from rewriter.engine.log import Lowered, Rewritten
from rewriter.engine.manager import Pass, Stage
from rewriter.engine.nodes import arguments, source_of
from rewriter.engine.op import Op
from rewriter.engine.prologue import HOIST, once_per_step
from rewriter.engine.refusal import Refusal
from rewriter.engine.unit import Unit
from rewriter.errors import summary

BROKEN = "it failed"


def lowering(kernels: Sequence[Kernel]) -> Pass:
    return Pass("kernels", Stage.LOWER, partial(_lower, kernels))


def _lower(kernels: Sequence[Kernel], unit: Unit) -> None:
    for node in list(unit.graph.nodes):
        candidates = [kernel for kernel in kernels if kernel.concerns(node)]
        if not node.users or not (candidates or Op.of(node)):
            continue
        sites = node.meta.get("sites")
        if not sites:  # an ATen operator that the platform tunes, or an op that the model calls itself
            op, nodes = Op.of(node), [node.meta[ORIGIN]] if ORIGIN in node.meta else []
            kind, name = (Rewritten, op.name) if op else (Lowered, candidates[0].op_name)
            sites = [kind(name, unit.place(node), nodes=nodes)]
            unit.log.events += sites
        kernel, sites[0].declined = _choose(node, candidates)
        for site in sites:
            site.kernel, site.approximation = (kernel.name, kernel.approximation) if kernel else (PLAIN, "")
    for marker in unit.graph.find_nodes(op="call_function", target=once_per_step.target):
        source_of(marker).meta[HOIST] = True
        marker.replace_all_uses_with(source_of(marker))
        unit.graph.erase_node(marker)


def _choose(node: Node, candidates: Sequence[Kernel]) -> tuple[Kernel | None, dict[str, str]]:
    declined = {}
    for kernel in candidates:
        try:
            kernel.apply(node)
        except Refusal as refusal:
            declined[kernel.name] = refusal.reason
        except Exception as error:  # nothing has been changed yet, so the next kernel can have its turn
            declined[kernel.name] = f"{BROKEN}: {summary(error)}"
        else:
            return kernel, declined
    if (op := Op.of(node)) and not node.meta.get(IN_AUTOCAST):  # there the backend expands it
        replace(node, op.plain, *arguments(node).values())
    return None, declined
