"""Replaces what a rule has matched with its op."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from rewriter.ir.driver import FROM_THE_DATA, Candidate, drive
from rewriter.ir.edit import SDPA_CHOICE, SITES, origins, replace_all
from rewriter.ir.legality import guarded_overflow
from rewriter.ir.nodes import holds, value
from rewriter.ir.passes import Pass
from rewriter.ir.refusal import Unlike
from rewriter.ir.rule import Rule, name_of
from rewriter.ir.spellings import is_copy
from rewriter.ir.unit import Unit
from rewriter.plan.graph import PLAIN, Site


def recognizing(rules: Sequence[Rule]) -> list[Pass]:
    """One pass for each op and stage, named after the op."""
    groups: dict[Any, list[Rule]] = {}
    for rule in rules:
        groups.setdefault((rule.op.name, rule.stage), []).append(rule)
    return [
        Pass(name, stage, partial(drive, group, _take), f"Rules: {', '.join(type(x).__name__ for x in group)}.")
        for (name, stage), group in groups.items()
    ]


def _take(unit: Unit, candidate: Candidate, taken: set[Node]) -> set[Node]:
    try:
        candidate.check()
        unit.plan.matches.append(_rewrite(unit, candidate))
    except GuardOnDataDependentSymNode:
        raise Unlike(FROM_THE_DATA) from None
    return {node for node in candidate.core if not node.users or candidate.root.users}


def _rewrite(unit: Unit, candidate: Candidate) -> Site:
    rule, root, found, core = candidate.rule, candidate.root, candidate.found, candidate.core

    def replacement(bound: dict[str, Any]) -> list[Tensor]:
        widened = {name: _widened(bound[name], value(root).dtype) for name in found.operands}
        new = rule.result(candidate.match({**bound, **widened}))
        news = [new] if isinstance(new, Tensor) else new
        return [_narrowed(x, value(old).dtype) for x, old in zip(news, candidate.results, strict=True)]

    merged = [earlier for node in sorted(core) for earlier in node.meta.get(SITES, ())]
    nodes = [*(name for earlier in merged for name in earlier.nodes), *origins(found.covered)]
    anchor = rule.anchor(candidate.match())
    last = max(core, key=lambda node: (not is_copy(node), node))  # a strength of 1.0 does not move the site
    site = Site(rule.op.name, unit.place(last, core), nodes, name_of(rule), unit.place(anchor) if anchor else None)
    if reason := guarded_overflow(root, core):
        site.kernel, site.declined = PLAIN, {"any": reason}
        return site
    choice = next(filter(None, (node.meta.get(SDPA_CHOICE) for node in core)), None)
    for node in replace_all(candidate.results, root, replacement, dict(found.bound)):
        if node.target == rule.op.target:
            node.meta.update({SITES: [site, *merged], SDPA_CHOICE: choice})
    return site


def _narrowed(result: Tensor, dtype: torch.dtype) -> Tensor:
    return result.to(dtype) if result.dtype != dtype and holds(result.dtype, dtype) else result


def _widened(operand: Tensor, dtype: torch.dtype) -> Tensor:
    if not operand.is_floating_point() or not dtype.is_floating_point or holds(operand.dtype, dtype):
        return operand
    return operand.to(torch.promote_types(operand.dtype, dtype))
