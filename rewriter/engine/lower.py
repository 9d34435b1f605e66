"""Gives each op the first kernel that takes it, or else its plain form."""

from collections.abc import Sequence
from functools import partial

from torch.fx import Node

from rewriter.engine.edit import replace
from rewriter.engine.kernel import PLAIN, Kernel
from rewriter.engine.log import Lowered
from rewriter.engine.manager import Pass, Stage
from rewriter.engine.nodes import arguments, value
from rewriter.engine.op import Op
from rewriter.engine.refusal import Refusal
from rewriter.engine.unit import Unit


def lowering(kernels: Sequence[Kernel]) -> Pass:
    return Pass("kernels", Stage.LOWER, partial(_lower, kernels))


def _lower(kernels: Sequence[Kernel], unit: Unit) -> None:
    for node in list(unit.graph.nodes):
        candidates = [kernel for kernel in kernels if kernel.target == node.target]
        if not node.users or not (candidates or Op.of(node)):
            continue
        sites = node.meta.get("sites")
        if not sites:  # an ATen operator that the platform tunes, or an op that the model calls itself
            sites = [Lowered(node.target.__name__.partition(".")[0], unit.place(node))]
            unit.log.events += sites
        kernel, sites[0].declined = _choose(node, candidates)
        for site in sites:
            site.kernel = kernel


def _choose(node: Node, candidates: Sequence[Kernel]) -> tuple[str, dict[str, str]]:
    args = list(arguments(node).values())
    declined = {}
    for kernel in candidates:
        try:
            kernel.check(*value(args))
            replace(node, kernel.run, *args)
        except Refusal as refusal:
            declined[kernel.name] = refusal.reason
        else:
            return kernel.name, declined
    if op := Op.of(node):
        replace(node, op.plain, *args)
    return PLAIN, declined
