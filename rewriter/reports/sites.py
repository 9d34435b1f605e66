"""A graph's matches and near misses: the things that a reader can select."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Data = Mapping[str, Any]  # a part of what `describe` returns

_SEARCHED = 200  # nodes
_METADATA_USERS = ("type_as", "view_as", "expand_as", "reshape_as")


@dataclass(frozen=True, eq=False)
class Site:
    key: str  # unique in the document, and never the user's text
    event: Data
    before: list[Data]
    after: list[Data]
    operands: list[Data]
    operand_names: list[str]
    is_fused: bool  # whether `after` ends in the op itself, which depends on the stage

    @property
    def is_match(self) -> bool:
        return "kernel" in self.event


def sites_of(graph: Data, prefix: str) -> list[Site]:
    """Matches, then near misses, each in the order in which they run."""
    before, after = ({node["name"]: node for node in graph[side]} for side in ("before", "after"))
    position = {name: index for index, name in enumerate(before)}

    def end(event: Data) -> int:
        return max((position.get(name, 0) for name in event["before"]), default=0)

    sites = []
    for index, event in enumerate([*sorted(graph["matches"], key=end), *sorted(graph["near_misses"], key=end)]):
        # A rule can match what another rule made, which is in neither graph.
        old = [before[name] for name in event["before"] if name in before]
        new = [after[name] for name in event.get("after", ())]
        is_fused = bool(new) and new[-1]["kind"] == "op"
        operands = _operands(new[-1:], after) if is_fused else _operands(old, before)
        names = [_name_of(node, after if is_fused else before, event["module"]) for node in operands]
        sites.append(Site(f"{prefix}-{index}", event, old, new, operands, names, is_fused))
    return sites


def caption(site: Site, sites: Sequence[Site]) -> str:
    """What tells it from the others of its op: its module, or else its operands."""

    def clues(each: Site) -> list[str]:
        line = f"line {each.event['source'].rpartition(':')[2]}"
        return [each.event["module"], *each.operand_names, " ".join(each.operand_names[:2]), line]

    others = [clues(other) for other in sites if other is not site and other.event["op"] == site.event["op"]]
    unique = (clue for clue in clues(site) if clue and not any(clue in other for other in others))
    return next(unique, clues(site)[-1])


def _name_of(node: Data, graph: Mapping[str, Data], module: str) -> str:
    """After the nearest argument, weight or other module that it comes from, with the items that were picked."""
    pending = [(node, "")]
    for each, items in pending:
        inputs = [graph[name] for name in data_inputs(each) if graph[name]["kind"] != "size"]
        weights = [x["label"] for x in inputs if x["kind"] == "weight"]
        if each["kind"] in ("input", "weight"):
            return each["label"] + items
        if each["kind"] != "view" and (weights or each["module"] not in ("", module)):
            return (each["module"] or weights[0]) + items
        picked = f"[{each['constants'][0]}]" if each["label"] == "getitem" and each["constants"] else ""
        pending += [(x, picked + items) for x in inputs] if len(pending) < _SEARCHED else []
    return node["label"]


def data_inputs(node: Data) -> list[str]:
    """Without the tensors that lend only a dtype or a shape, whose edges would cross the whole picture."""
    return node["inputs"][:1] if node["label"] in _METADATA_USERS else node["inputs"]


def _operands(nodes: list[Data], graph: Mapping[str, Data]) -> list[Data]:
    inner = {node["name"] for node in nodes}
    outer = dict.fromkeys(name for node in nodes for name in data_inputs(node) if name not in inner)
    return [graph[name] for name in outer if graph[name]["kind"] != "size"]
