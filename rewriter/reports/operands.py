"""Names the operands of a match or a near miss in the model's own words, and tells like ones apart by them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from rewriter.plan.graph import Line
from rewriter.reports.figures import Figure, Mark

_METADATA_USERS = ("type_as", "view_as", "expand_as", "reshape_as")
_COPIES = ("to", "type_as", "contiguous", "clone")
_PARTS = ("slice", "select", "narrow")
_JOINS = ("cat", "stack")
_DEPTH, _MOST_ARGUMENTS = 2, 4  # of the calls in a name


class Operand(NamedTuple):
    parameter: str  # empty for a near miss, which calls no op
    name: str
    type: str


def data_inputs(node: Line) -> list[str]:
    """Without the tensors that lend only a dtype or a shape, whose edges would cross the whole picture."""
    return node.inputs[:1] if node.label in _METADATA_USERS else node.inputs


def picked_item(node: Line) -> str:
    return f"[{node.constants[0]}]" if node.label == "getitem" and node.constants else ""


def operands_of(figure: Figure) -> dict[Mark, list[Operand]]:
    """A match has those of its op, whichever stage the figure shows."""
    with_ops = replace(figure, after=figure.plan.listings.get("fused", []))
    before, fused = _Names(figure.before), _Names(with_ops.after)
    found = {}
    for mark, twin in zip(figure.marks, with_ops.marks, strict=True):
        if calls := [node for node in twin.after if node.operands and node.label == mark.record.op]:
            names, given = fused, calls[-1].operands
        else:
            inner = {node.name for node in mark.before}
            outer = dict.fromkeys(name for node in mark.before for name in data_inputs(node) if name not in inner)
            names, given = before, [("", name) for name in outer]
        nodes = [(parameter, names.nodes[name]) for parameter, name in given]
        found[mark] = [Operand(parameter, names.of(x), x.type) for parameter, x in nodes if x.kind != "size"]
    return found


def captions(operands: Mapping[Mark, Sequence[Operand]]) -> dict[Mark, str]:
    """What tells each mark from the others of its op: its module, or else its operands, or else its line."""
    clues, owners = {}, defaultdict(set)
    for mark, own in operands.items():
        names, line = sorted((x.name for x in own), key=lambda name: "(" in name), mark.record.source.rpartition(":")[2]
        clues[mark] = [mark.record.module, *names, " ".join(names[:2]), f"line {line}"]
        for clue in clues[mark]:
            owners[mark.record.op, clue].add(mark)
    return {
        mark: next((clue for clue in own if clue and owners[mark.record.op, clue] == {mark}), own[-1])
        for mark, own in clues.items()
    }


class _Names:
    """A tensor goes by an argument, a weight or a module only if it has that value. Any other is written as a call."""

    def __init__(self, nodes: Sequence[Line]) -> None:
        self.nodes = {node.name: node for node in nodes}
        used_inside = set()
        for node in nodes:
            if node.kind != "size" and not self._is_alias(node):
                sources = (self._source(x)[0] for x in self._inputs(node))
                used_inside |= {x.name for x in sources if f"{node.module}.".startswith(f"{x.module}.")}
        results = defaultdict(list)
        for node in nodes:
            if node.kind in ("call", "op") and node.module and not (self._is_alias(node) or node.name in used_inside):
                results[node.module].append(node.name)
        self._modules = {names[0]: module for module, names in results.items() if len(names) == 1}

    def of(self, node: Line, depth: int = 0) -> str:
        node, items = self._source(node)
        if node.kind in ("input", "weight") or node.name in self._modules:
            return self._modules.get(node.name, node.label) + items
        inputs = list(self._inputs(node))
        shown = inputs[: 0 if depth == _DEPTH else _MOST_ARGUMENTS if not depth or node.label in _JOINS else 1]
        names = [self.of(x, depth + 1) for x in shown]
        return f"{node.label}({', '.join(names if shown == inputs else [*names, '…'])}){items}"

    def _inputs(self, node: Line) -> Iterator[Line]:
        return (x for x in map(self.nodes.__getitem__, data_inputs(node)) if x.kind != "size")

    def _is_alias(self, node: Line) -> bool:
        """Whether it holds values of its one input."""
        return (node.kind == "view" or node.label in _COPIES) and len(list(self._inputs(node))) == 1

    def _source(self, node: Line) -> tuple[Line, str]:
        """The node before any views and casts, and the subscripts that they add up to."""
        items = ""
        while self._is_alias(node):
            items = ("[…]" if node.label in _PARTS and not items.startswith("[…]") else picked_item(node)) + items
            node = next(self._inputs(node))
        return node, items
