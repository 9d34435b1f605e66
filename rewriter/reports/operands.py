"""Names the operands of a match or a near miss in the model's own words, and tells like ones apart by them."""

from collections.abc import Mapping

from rewriter.plan.graph import Line
from rewriter.reports.figures import Figure, Mark

_SEARCHED = 200  # nodes
_METADATA_USERS = ("type_as", "view_as", "expand_as", "reshape_as")


def data_inputs(node: Line) -> list[str]:
    """Without the tensors that lend only a dtype or a shape, whose edges would cross the whole picture."""
    return node.inputs[:1] if node.label in _METADATA_USERS else node.inputs


def picked_item(node: Line) -> str:
    return f"[{node.constants[0]}]" if node.label == "getitem" and node.constants else ""


def operands(mark: Mark, figure: Figure) -> list[tuple[str, Line]]:
    """Each with its name."""
    nodes, side = (mark.after[-1:], figure.after) if mark.is_fused else (mark.before, figure.before)
    graph, inner = {node.name: node for node in side}, {node.name for node in nodes}
    outer = dict.fromkeys(name for node in nodes for name in data_inputs(node) if name not in inner)
    return [(_name_of(x, graph, mark.record.module), x) for x in map(graph.__getitem__, outer) if x.kind != "size"]


def captions(figure: Figure) -> dict[Mark, str]:
    """What tells each mark from the others of its op: its module, or else its operands, or else its line."""
    clues = {}
    for mark in figure.marks:
        names = [name for name, _ in operands(mark, figure)]
        clues[mark] = [mark.record.module, *names, " ".join(names[:2]), f"line {mark.record.source.rpartition(':')[2]}"]

    def caption(mark: Mark) -> str:
        taken = {clue for x in clues if x is not mark and x.record.op == mark.record.op for clue in clues[x]}
        return next((clue for clue in clues[mark] if clue and clue not in taken), clues[mark][-1])

    return {mark: caption(mark) for mark in clues}


def _name_of(node: Line, graph: Mapping[str, Line], module: str) -> str:
    """After the nearest argument, weight or other module that it comes from, with the items that were picked."""
    pending = [(node, "")]
    for each, items in pending:
        inputs = [graph[name] for name in data_inputs(each) if graph[name].kind != "size"]
        weights = [x.label for x in inputs if x.kind == "weight"]
        if each.kind in ("input", "weight"):
            return each.label + items
        if each.kind != "view" and (weights or each.module not in ("", module)):
            return (each.module or weights[0]) + items
        if len(pending) < _SEARCHED:
            pending += [(x, picked_item(each) + items) for x in inputs]
    return node.label
