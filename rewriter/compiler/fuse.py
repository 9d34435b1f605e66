"""Gives a group of ops to one kernel. A group that no kernel takes stays apart, for the backend to fuse."""

from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from torch import Tensor
from torch.fx import Node

from rewriter._torch import pytree
from rewriter._torch.tensors import symbolically
from rewriter.ir.driver import Candidate, drive
from rewriter.ir.edit import origins, replace_all
from rewriter.ir.kernel import Kernel, call_with, named, require_suited
from rewriter.ir.nodes import arguments, is_tensor, value
from rewriter.ir.offer import Offer, assign, first_that_takes, sites_of
from rewriter.ir.passes import Pass, Stage
from rewriter.ir.refusal import Refusal, require
from rewriter.ir.rule import Fusion
from rewriter.ir.unit import Unit
from rewriter.ops.op import Op
from rewriter.plan.graph import Group


def fusing(fusions: Sequence[Fusion], offer: Offer) -> Pass:
    offered = [fusion for fusion in fusions if any(kernel.op is fusion.op for kernel in offer.kernels)]
    names = ", ".join(dict.fromkeys(fusion.op.name for fusion in offered)) or "none on this platform"
    about = f"Gives groups of ops to one kernel: {names}."
    return Pass("fusions", Stage.LOWER, partial(drive, offered, partial(_take, offer)), about)


def _take(offer: Offer, unit: Unit, candidate: Candidate, taken: set[Node]) -> set[Node] | None:
    op, covered = candidate.rule.op, set(candidate.found.covered)
    if covered & taken:
        return None
    members = [node for node in sorted(covered) if Op.of(node)]
    sites = [site for node in members for site in sites_of(unit, node)]
    nodes = [*(name for site in sites for name in site.nodes), *origins(covered)]
    group = Group(op.name, unit.place(max(members, default=candidate.root), members), nodes)
    group.members, group.results = list(map(unit.plan.matches.index, sites)), origins(candidate.results)

    def apply(kernel: Kernel) -> None:
        """The user's choice for a member stands, and so does a member's kernel that the platform prefers."""
        for member in filter(None, map(Op.of, members)):
            require(member.name not in offer.chosen, f"a kernel was chosen for {member.name}")
        for other in takewhile(lambda other: (other.name, other.op) != (kernel.name, op), offer.kernels):
            is_preferred = any(_would_take(other, node) for node in members)
            require(not is_preferred, f"the kernel {other.name} comes first, and takes one of its members")
        _replace(candidate, kernel)

    operands = value(
        [arg for node in sorted(covered) for arg in node.all_input_nodes if arg not in covered and is_tensor(arg)]
    )
    kernels = offer.ranked(group, operands, [k for k in offer.kernels if k.op is op], offer.chosen.get(op.name))
    if kernel := first_that_takes(kernels, apply, candidate.root, group, sites):
        assign(kernel, [group, *sites])
        unit.plan.fusions.append(group)
    return covered if kernel else None


def _would_take(kernel: Kernel, node: Node) -> bool:
    if not kernel.concerns(node):
        return False
    try:
        require_suited(kernel, value(named(kernel, list(arguments(node).values()))))
    except Exception as error:  # if it is broken, the member gets to it and reports that
        return not isinstance(error, Refusal)
    return True


def _replace(candidate: Candidate, kernel: Kernel) -> None:
    fusion, found = candidate.rule, candidate.found
    assert isinstance(fusion, Fusion)
    candidate.check()
    # A part of the group must not stay alive, even to lend its size.
    parts = {
        name: value(term) for name, term in found.bound.items() if isinstance(term, Node) and term in found.covered
    }
    with symbolically(value(candidate.root)):
        fakes = named(kernel, fusion.arguments(candidate.match()))
    is_own_operand = any(x is part for x in pytree.tree_leaves(fakes) for part in parts.values())
    require(not is_own_operand, "one of its intermediates is also its operand")
    require_suited(kernel, fakes)

    def replacement(bound: dict[str, Any]) -> Sequence[Tensor]:
        assert kernel.run
        new = call_with(kernel.run, named(kernel, fusion.arguments(candidate.match({**bound, **parts}))))
        return [new] if isinstance(new, Tensor) else new

    if kernel.run:
        operands = {name: term for name, term in found.bound.items() if name not in parts}
        replace_all(candidate.results, candidate.root, replacement, operands)
