"""The one search that rules and fusions share. They differ only in what is done with a candidate."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, has_free_unbacked_symbols

from rewriter.ir.edit import origins
from rewriter.ir.legality import require_legal
from rewriter.ir.nodes import is_cast, is_reshape, is_tensor, is_widening, trusting_the_data, value
from rewriter.ir.pattern import Found, variables
from rewriter.ir.refusal import Refusal, Unlike, require_not_false
from rewriter.ir.rule import Fusion, Match, Rule
from rewriter.ir.unit import Unit
from rewriter.plan.graph import NearMiss

FROM_THE_DATA = "one of its sizes or constants depends on the data"
_ADVICE = "A near miss runs as written. If your line means the op, change it, or add a rule."
_Miss = tuple[NearMiss, set[Node]]  # with its core


@dataclass(frozen=True)
class Candidate:
    """One way in which a rule's pattern fits at a node."""

    rule: Rule
    root: Node
    found: Found

    @cached_property
    def core(self) -> set[Node]:
        """The matched nodes, without casts and reshapes."""
        return {node for node in self.found.covered if not is_cast(node) and not is_reshape(node)}

    @cached_property
    def results(self) -> list[Node]:
        """The nodes that are to be replaced, in the order of the op's results."""
        named = [self.found.bound[name] for name in self.rule.also_replaces]
        return named if self.root in named else [self.root, *named]

    def match(self, values: Mapping[str, Any] | None = None) -> Match:
        """What the rule sees: the graph's own fakes, or the `values` on which a replacement is being traced."""
        values = value(dict(self.found.bound)) if values is None else values
        return Match({**values, "out": value(self.root)}, variables(self.rule.pattern))

    def resembles(self) -> bool:
        try:
            return self.rule.resembles(self.match())
        except GuardOnDataDependentSymNode:
            return False

    def check(self) -> None:
        """Refuses unless the rule's conditions hold, and then those that hold for every rule."""
        require_not_false(self.rule.check(self.match()))  # type: ignore[func-returns-value]
        require_legal(self.root, self.found.covered, [node for node in self.results if node is not self.root])


# Gets a candidate and the nodes that are taken. Returns those that it takes, or None to pass. A refusal is a near miss.
Take = Callable[[Unit, Candidate, set[Node]], set[Node] | None]


def drive(rules: Sequence[Rule], take: Take, unit: Unit) -> None:
    misses: list[_Miss] = []
    taken: set[Node] = set()
    # Backwards, so that the largest match comes first: a norm with its weight before the norm alone.
    for root in reversed(list(unit.graph.nodes)):
        for candidate in _candidates(rules, root, taken):
            try:
                if candidate.resembles() and (nodes := take(unit, candidate, taken)) is not None:
                    taken |= nodes
                    break
            except Refusal as refusal:
                misses.append(_miss(unit, candidate, refusal))
    if any(map(_has_sizes_from_data, unit.graph.nodes)):
        misses[:0] = _undecided([rule for rule in rules if not isinstance(rule, Fusion)], unit, taken)
    # One site is tried in many ways. It is a near miss only if none worked, and then only once.
    for miss, core in sorted(misses, key=lambda miss: len(miss[1])):
        if not core & taken:
            unit.plan.near_misses.append(miss)
            taken |= core


def _candidates(rules: Sequence[Rule], root: Node, taken: set[Node]) -> Iterator[Candidate]:
    if root not in taken and root.users and is_tensor(root) and not is_widening(root):
        yield from (Candidate(rule, root, found) for rule in rules for found in rule.pattern.match(root, Found()))


def _miss(unit: Unit, candidate: Candidate, refusal: Refusal) -> _Miss:
    core, advice = candidate.core, "" if isinstance(refusal, Unlike) else _ADVICE
    place = unit.place(refusal.node or max(core), core)
    return NearMiss(candidate.rule.op.name, place, refusal.reason, origins(core), advice=advice), core


def _has_sizes_from_data(node: Node) -> bool:
    return is_tensor(node) and not value(node).is_nested and has_free_unbacked_symbols(value(node).shape)


def _undecided(rules: Sequence[Rule], unit: Unit, taken: set[Node]) -> list[_Miss]:
    """The sites that would match if sizes from the data, such as lengths from `tolist()`, were known to be equal."""
    refusal, undecided = Unlike(FROM_THE_DATA), []
    with trusting_the_data():
        for candidate in (x for root in unit.graph.nodes for x in _candidates(rules, root, taken)):
            try:
                if not candidate.rule.resembles(candidate.match()):
                    continue
                candidate.check()
            except Refusal:
                continue
            except GuardOnDataDependentSymNode:
                pass
            undecided.append(_miss(unit, candidate, refusal))
    return undecided
