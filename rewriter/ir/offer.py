"""The kernels that a graph is offered, and how a site gets one and records why the others declined."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from rewriter.errors import summary
from rewriter.ir.edit import KERNEL, SITES, WITHIN, marking, origins
from rewriter.ir.kernel import Kernel, named, require_suited
from rewriter.ir.refusal import Missing, NoGain, Refusal
from rewriter.ir.unit import Unit
from rewriter.ops.op import Op
from rewriter.plan.graph import BROKEN, PLAIN, Place, Site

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

    def would_choose(self, op: Op, operands: Sequence[Any], node: Node, place: Place) -> Site:
        """A site with the kernel that lowering would give a call in the node's place. The graph stays as it is."""
        site, kernels = Site(op.name, place), [kernel for kernel in self.kernels if kernel.op is op]

        def apply(kernel: Kernel) -> None:
            require_suited(kernel, named(kernel, operands))

        ranked = self.ranked(site, operands, kernels, self.chosen.get(op.name))
        assign(first_that_takes(ranked, apply, node, site, [site]), [site])
        return site


def sites_of(unit: Unit, node: Node) -> list[Site]:
    """An op that the model calls itself becomes a match here. An ATen operator is none."""
    if not node.meta.get(SITES) and (op := Op.of(node)):
        node.meta[SITES] = [Site(op.name, unit.place(node), origins([node]))]
        unit.plan.matches += node.meta[SITES]
    return node.meta.get(SITES, [])


def first_that_takes(
    kernels: Sequence[Kernel], apply: Callable[[Kernel], None], node: Node, site: Site, told: Sequence[Site]
) -> Kernel | None:
    """`apply` replaces the site's node, or raises with the graph as it was. The sites in `told` get each reason."""
    for kernel in kernels:
        try:
            with marking(node, {KERNEL: kernel.name, **inside(node, site)}):
                apply(kernel)
            return kernel
        except Exception as error:
            reason = error.reason if isinstance(error, Refusal) else f"{BROKEN}: {summary(error)}"
            for each in told:
                each.declined.setdefault(kernel.name, reason)
                if isinstance(error, Missing) or not isinstance(error, Refusal):
                    each.unusable.append(kernel.name)
                if isinstance(error, NoGain):
                    names = [kernel.name] if each is site else [kernel.name, site.op]
                    each.passed_over = list(dict.fromkeys([*each.passed_over, *names]))
    return None


def inside(node: Node, site: Site) -> dict[str, tuple[Site, ...]]:
    return {WITHIN: (*(node.meta.get(WITHIN) or ()), site)}


def assign(kernel: Kernel | None, sites: Sequence[Site]) -> None:
    for site in sites:
        site.kernel, site.approximation = (kernel.name, kernel.approximation) if kernel else (PLAIN, "")
        site.declined.pop(site.kernel, None)  # it may have declined a group that the site is in
