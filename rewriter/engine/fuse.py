"""Gives a group of ops to one kernel. A group that no kernel takes stays apart, for the backend to fuse."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from rewriter.engine.edit import as_kernel, origins, replace_all
from rewriter.engine.guards import guard
from rewriter.engine.kernel import Kernel
from rewriter.engine.log import Fused
from rewriter.engine.lower import sites_of
from rewriter.engine.manager import Pass, Stage
from rewriter.engine.nodes import is_tensor, is_widening, value
from rewriter.engine.op import Op
from rewriter.engine.pattern import Found, variables
from rewriter.engine.refusal import require
from rewriter.engine.rule import Fusion, Match
from rewriter.engine.unit import Unit
from rewriter.torch_internals import pytree, symbolically


def fusing(fusions: Sequence[Fusion], kernels: Sequence[Kernel], chosen: Collection[str]) -> Pass:
    """`chosen` names the ops whose kernel the user chose."""
    offered = [fusion for fusion in fusions if any(kernel.op is fusion.op for kernel in kernels)]
    return Pass("fusions", Stage.LOWER, _Fuser(offered, kernels, chosen).run)


@dataclass
class _Fuser:
    fusions: Sequence[Fusion]
    kernels: Sequence[Kernel]
    chosen: Collection[str]

    def run(self, unit: Unit) -> None:
        taken: set[Node] = set()
        for root in reversed(list(unit.graph.nodes)):  # the largest group first
            if root in taken or not root.users or not is_tensor(root) or is_widening(root):
                continue
            groups = ((fusion, found) for fusion in self.fusions for found in fusion.pattern.match(root, Found()))
            for fusion, found in groups:
                if (
                    not found.covered & taken
                    and _resembles(fusion, root, found)
                    and self._try(unit, fusion, root, found)
                ):
                    taken |= found.covered
                    break

    def _try(self, unit: Unit, fusion: Fusion, root: Node, found: Found) -> bool:
        members = [node for node in sorted(found.covered) if Op.of(node)]
        sites = [site for node in members for site in sites_of(unit, node)]
        named = [found.bound[name] for name in fusion.also_replaces]
        results = named if root in named else [root, *named]
        nodes = [*(name for site in sites for name in site.nodes), *origins(found.covered)]
        place = unit.place(max(members, default=root), members)
        event = Fused(fusion.op.name, place, nodes=nodes, members=sites, results=origins(results))
        for kernel in (kernel for kernel in self.kernels if kernel.op is fusion.op):
            try:
                self._require_precedence(kernel, members)
                with as_kernel(kernel.name, root):
                    _apply(fusion, kernel, results, found)
            except Exception as error:  # nothing has been changed yet
                for site in sites:
                    site.note_refusal(kernel.name, error)
                continue
            for site in (event, *sites):
                site.kernel, site.approximation = kernel.name, kernel.approximation
                site.declined.pop(kernel.name, None)  # it may have declined a larger group
            unit.log.events.append(event)
            return True
        return False

    def _require_precedence(self, kernel: Kernel, members: Sequence[Node]) -> None:
        """The user's choice for a member stands, and so does a member's kernel that the platform prefers."""
        for op in filter(None, map(Op.of, members)):
            require(op.name not in self.chosen, f"a kernel was chosen for {op.name}")
        for other in self.kernels[: self.kernels.index(kernel)]:
            require(not any(map(other.concerns, members)), f"{other.name} comes first")


def _resembles(fusion: Fusion, root: Node, found: Found) -> bool:
    try:
        return fusion.resembles(Match(value({**found.bound, "out": root}), variables(fusion.pattern)))
    except GuardOnDataDependentSymNode:
        return False


def _apply(fusion: Fusion, kernel: Kernel, results: Sequence[Node], found: Found) -> None:
    root = max(results)
    match = Match(value({**found.bound, "out": root}), variables(fusion.pattern))
    fusion.check(match)
    guard(root, found.covered, [node for node in results if node is not root])
    # A part of the group must not stay alive, even to lend its size.
    parts = {
        name: value(term) for name, term in found.bound.items() if isinstance(term, Node) and term in found.covered
    }
    operands = {name: term for name, term in found.bound.items() if name not in parts}
    with symbolically(value(root)):
        arguments = fusion.arguments(match)
    is_own_operand = any(x is part for x in pytree.tree_leaves(arguments) for part in parts.values())
    require(not is_own_operand, "one of its intermediates is also its operand")
    kernel.check(*arguments)
    kernel.worthwhile(*arguments)

    def replacement(bound: dict[str, Any]) -> Sequence[Tensor]:
        assert kernel.run
        new = kernel.run(*fusion.arguments(Match({**bound, **parts, "out": value(root)}, variables(fusion.pattern))))
        return [new] if isinstance(new, Tensor) else new

    if kernel.run:
        replace_all(results, root, replacement, operands)
