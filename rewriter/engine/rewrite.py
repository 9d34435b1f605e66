"""Applies the rules of one op to a graph."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from rewriter.engine.edit import SDPA_CHOICE, origins, replace_all
from rewriter.engine.guards import guard, guarded_overflow
from rewriter.engine.kernel import PLAIN
from rewriter.engine.log import Refused, Rewritten
from rewriter.engine.manager import Pass
from rewriter.engine.nodes import holds, is_cast, is_reshape, is_tensor, is_widening, value
from rewriter.engine.op import Op
from rewriter.engine.pattern import Found, variables
from rewriter.engine.refusal import Refusal, require
from rewriter.engine.rule import Match, Rule, name_of
from rewriter.engine.unit import Unit


def rule_passes(rules: Sequence[Rule]) -> list[Pass]:
    """One pass for each op and stage, named after the op."""
    groups: dict[Any, list[Rule]] = {}
    for rule in rules:
        groups.setdefault((rule.op.name, rule.stage), []).append(rule)
    return [Pass(name, stage, partial(_apply, group)) for (name, stage), group in groups.items()]


def _apply(rules: Sequence[Rule], unit: Unit) -> None:
    misses: list[tuple[Refused, set[Node]]] = []
    rewritten: set[Node] = set()
    # Backwards, so that the largest match comes first: a norm with its weight before the norm alone.
    for root in reversed(list(unit.graph.nodes)):
        if root in rewritten or not root.users or not is_tensor(root) or is_widening(root):
            continue
        candidates = ((rule, found) for rule in rules for found in rule.pattern.match(root, Found()))
        for rule, found in candidates:
            core = {node for node in found.covered if not is_cast(node) and not is_reshape(node)}
            try:
                if _try(unit, rule, root, found, core):
                    rewritten |= {node for node in core if not node.users or root.users}
                    break
            except Refusal as refusal:
                place = unit.place(refusal.node or max(core), core)
                misses.append((Refused(rule.op.name, place, refusal.reason, origins(core)), core))
    # One site is tried in many ways. It is a near miss only if none worked, and then only once.
    for miss, core in sorted(misses, key=lambda miss: len(miss[1])):
        if not core & rewritten:
            unit.log.events.append(miss)
            rewritten |= core


def _try(unit: Unit, rule: Rule, root: Node, found: Found, core: set[Node]) -> bool:
    match, resembles = Match(value({**found.bound, "out": root}), variables(rule.pattern)), False
    try:
        if resembles := rule.resembles(match):
            rule.check(match)
            others = [found.bound[name] for name in rule.also_replaces]
            guard(root, found.covered, others)
            _rewrite(unit, rule, [root, *others], found, core, rule.anchor(match))
    except GuardOnDataDependentSymNode:
        require(not resembles, "one of its sizes or constants depends on the data")
    return resembles


def _rewrite(
    unit: Unit, rule: Rule, results: Sequence[Node], found: Found, core: set[Node], anchor: Node | None
) -> None:
    root = results[0]

    def replacement(bound: dict[str, Any]) -> list[Tensor]:
        widened = {name: _widened(bound[name], value(root).dtype) for name in found.operands}
        new = rule.result(Match({**bound, **widened, "out": value(root)}, variables(rule.pattern)))
        news = [new] if isinstance(new, Tensor) else new
        return [_narrowed(x, value(old).dtype) for x, old in zip(news, results, strict=True)]

    merged = [earlier for node in sorted(core) for earlier in node.meta.get("sites", ())]
    nodes = [*(name for earlier in merged for name in earlier.nodes), *origins(found.covered)]
    site = Rewritten(
        rule.op.name, unit.place(max(core), core), nodes=nodes, anchor=unit.place(anchor) if anchor else None
    )
    site.rule = name_of(rule)
    if reason := guarded_overflow(root, core):
        site.kernel, site.declined = PLAIN, {"any": reason}
        unit.log.events.append(site)
        return
    choice = next(filter(None, (node.meta.get(SDPA_CHOICE) for node in core)), None)
    for node in replace_all(results, root, replacement, dict(found.bound)):
        if Op.of(node) is rule.op:
            node.meta.update({"sites": [site, *merged], SDPA_CHOICE: choice})
    unit.log.events.append(site)


def _narrowed(result: Tensor, dtype: torch.dtype) -> Tensor:
    return result.to(dtype) if result.dtype != dtype and holds(result.dtype, dtype) else result


def _widened(operand: Tensor, dtype: torch.dtype) -> Tensor:
    if not operand.is_floating_point() or not dtype.is_floating_point or holds(operand.dtype, dtype):
        return operand
    return operand.to(torch.promote_types(operand.dtype, dtype))
