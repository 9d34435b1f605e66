"""Folds a graph's nodes into fewer boxes.

Sizes are hidden, weights become captions, views join what they view, and the nodes that a rule adds to prepare
an op's operands share a box.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from string import Template
from typing import Literal

from rewriter.plan.graph import Line, Site
from rewriter.reports.figures import Mark
from rewriter.reports.operands import data_inputs, picked_item

Side = Literal["before", "after"]


@dataclass(eq=False)
class Box:
    nodes: list[Line]
    inputs: list["Box"]
    weights: list[str]
    marks: list[Mark]
    fused: Mark | None  # the match whose op this is
    code: list[str] = field(default_factory=list)  # a line for each node

    @property
    def name(self) -> str:
        return self.nodes[0].name

    @property
    def kind(self) -> str:
        return self.nodes[0].kind

    @property
    def match(self) -> Mark | None:
        return next((mark for mark in self.marks if mark.is_match), None)

    @property
    def title(self) -> str:
        titles = [picked_item(node) or node.label for node in self.nodes]
        return " · ".join(titles) if len(titles) <= 3 else f"{titles[0]} · {len(titles) - 1} more"

    @property
    def captions(self) -> list[str]:
        kernel = self.fused.record.kernel if self.fused and isinstance(self.fused.record, Site) else ""
        result = self.nodes[-1].type
        shape = "" if result.startswith("(") else _compact(result)  # a tuple's parts follow, each with its shape
        return [text for text in (kernel, _owners(self.weights), shape) if text]

    def absorb(self, other: "Box") -> None:
        self.nodes += other.nodes
        self.code += other.code
        self.weights += other.weights
        self.inputs += [source for source in other.inputs if source is not self]


def boxes_of(nodes: Sequence[Line], marks: Sequence[Mark], side: Side) -> list[Box]:
    marks_at = defaultdict(list)
    for mark in marks:
        for node in getattr(mark, side):
            marks_at[node.name].append(mark)
    results = {mark.after[-1].name: mark for mark in marks if mark.is_fused and side == "after"}
    weights = {node.name: node.label for node in nodes if node.kind == "weight"}
    shown = [node for node in nodes if node.kind not in ("size", "weight")]
    uses = Counter(name for node in shown for name in data_inputs(node))
    names = {node.name: _name(node) for node in nodes}

    box_of: dict[str, Box] = {}
    preparations: dict[Mark, Box] = {}
    for node in shown:
        name = node.name
        if node.kind == "input" and not uses[name]:
            continue
        inputs = [box_of[arg] for arg in data_inputs(node) if arg in box_of]
        own_weights = [weights[arg] for arg in data_inputs(node) if arg in weights]
        box = Box([node], inputs, own_weights, marks_at[name], results.get(name), [_code(node, names)])
        if side == "after" and box.match and box.match.is_fused and box.kind != "op":
            host = preparations.setdefault(box.match, box)
        else:
            host = inputs[0] if _joins_its_input(box, uses) else box
        if host is not box:
            host.absorb(box)
        box_of[name] = host
    return list(dict.fromkeys(box_of.values()))


def _name(node: Line) -> str:
    """Sizes have no box, so they go by their values in the traced call."""
    return node.type if node.kind == "size" else node.label if node.kind in ("input", "weight") else node.name


def _code(node: Line, names: Mapping[str, str]) -> str:
    call = Template(node.code).safe_substitute(names)
    if node.kind == "output":
        return f"return {call}"
    return names[node.name] + (node.type and f": {node.type}") + (call and f" = {call}")


def _joins_its_input(box: Box, uses: Counter[str]) -> bool:
    if box.kind != "view" or len(box.inputs) != 1:
        return False
    source = box.inputs[0]
    # Never across the border of a mark, so that a highlight covers exactly its nodes.
    return source.kind in ("call", "view") and uses[source.nodes[-1].name] == 1 and source.marks == box.marks


def _compact(type_text: str) -> str:
    """`bfloat16[1, 77]` becomes `bf16[1,77]`: shapes decide how wide the boxes are."""
    return re.sub(r"(f)loat|(i)nt|(c)omplex| ", r"\1\2\3", type_text)


def _owners(weights: list[str]) -> str:
    """`mlp.0.weight`, `mlp.0.bias` and `mlp.2.weight` become `mlp.*`."""
    if len(weights) < 2:
        return "".join(weights)
    shared = []
    for parts in zip(*(weight.split(".") for weight in weights), strict=False):
        if len(set(parts)) > 1:
            break
        shared.append(parts[0])
    return ".".join([*shared, "*"]) if shared else ", ".join(weights)
