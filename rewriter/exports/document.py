"""The event log and its graphs as plain data: the `.json` export, and what the page and the SVG are drawn from."""

import linecache
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from rewriter.capture.session import Session
from rewriter.engine.edit import ORIGIN
from rewriter.engine.log import GraphLog, Lowered, Refused, Rewritten
from rewriter.engine.nodes import dtype_name, value
from rewriter.engine.op import Op
from rewriter.review.report import build_report
from rewriter.review.table import fold
from rewriter.torch_internals import OpOverload, size_hint


def distinct_graphs(session: Session, stage: str) -> dict[GraphLog, list[str]]:
    """Each graph once, with the regions that run it."""
    users: dict[GraphLog, dict[str, None]] = {}
    for region in session.regions:
        for graph in (graph for run in region.log.runs for graph in run):
            is_shown = not region.is_extra or any(isinstance(event, Rewritten | Refused) for event in graph.events)
            if graph.graphs and stage in graph.graphs and "normalized" in graph.graphs and is_shown:
                users.setdefault(graph, {})[region.path] = None
    return {graph: list(paths) for graph, paths in users.items()}


def describe(session: Session, stage: str) -> dict[str, Any]:
    graphs = [_graph(graph, regions, stage) for graph, regions in distinct_graphs(session, stage).items()]
    return {**build_report(session).to_dict(), "model": type(session.model).__name__, "stage": stage, "graphs": graphs}


def _graph(log: GraphLog, regions: list[str], stage: str) -> dict[str, Any]:
    assert log.graphs is not None
    before, after = log.graphs["normalized"], log.graphs[stage]
    matches = log.of(Rewritten)
    return {
        "title": ", ".join(fold(regions)),
        "regions": regions,
        "before": [_node(node) for node in before.graph.nodes],
        "after": [_node(node) for node in after.graph.nodes],
        "matches": [
            {
                **_event(site),
                "kernel": site.kernel,
                "declined": site.declined,
                "approximation": site.approximation,
                "after": _made_for(site, after),
            }
            for site in matches
        ],
        "near_misses": [{**_event(miss), "reason": miss.reason} for miss in log.of(Refused)],
    }


def _event(event: Lowered | Refused) -> dict[str, Any]:
    file, _, line = event.place.source.rpartition(":")
    first = max(int(line) - 4, 1)
    return {
        "op": event.op,
        "module": event.place.module,
        "source": event.place.source,
        "code": {
            "first_line": first,
            "lines": [text.rstrip() for text in linecache.getlines(file)[first - 1 : int(line) + 2]],
        },
        "before": list(dict.fromkeys(event.nodes)),
    }


def _made_for(site: Lowered, module: GraphModule) -> list[str]:
    """The nodes that stand for a site: its own, and the new ones that lead up to its result."""
    own = [node for node in module.graph.nodes if node.meta.get(ORIGIN) in site.nodes[-1:]]
    pending = own or [node for node in module.graph.nodes if any(s is site for s in node.meta.get("sites", ()))]
    found = set()
    while pending:
        found.add(node := pending.pop())
        inner = (arg for arg in node.all_input_nodes if arg.meta.get(ORIGIN) in (None, *site.nodes))
        pending += [arg for arg in inner if arg not in found and arg.op != "placeholder"]
    return [node.name for node in sorted(found)]


def _node(node: Node) -> dict[str, Any]:
    place = node.meta["place"]
    return {
        "name": node.name,
        "kind": kind(node),
        "label": node.meta.get("label") or label(node),
        "inputs": [arg.name for arg in node.all_input_nodes],
        "constants": [repr(arg) for arg in node.args if isinstance(arg, int | float | str | torch.dtype)],
        "type": type_text(value(node)),
        "module": place.module,
        "source": place.source,
    }


def kind(node: Node) -> str:
    if isinstance(value(node), torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
        return "size"
    if node.op in ("placeholder", "get_attr"):
        return "weight" if node.meta.get("is_weight") else "input"
    if node.op == "output":
        return "output"
    is_view = node.target is operator.getitem or (isinstance(node.target, OpOverload) and node.target.is_view)
    return "op" if Op.of(node) else "view" if is_view and label(node) != "to" else "call"


def label(node: Node) -> str:
    if op := Op.of(node):
        return op.name
    return getattr(node.target, "__name__", node.name).partition(".")[0]


def type_text(fake: Any) -> str:
    """As in `bfloat16[1, 4096, 3072]`, with the sizes of the traced call."""
    if isinstance(fake, torch.Tensor):
        return f"{dtype_name(fake.dtype)}{[size_hint(size) for size in fake.shape]}"
    if isinstance(fake, tuple | list):
        return f"({', '.join(map(type_text, fake))})"
    return "" if fake is None else str(size_hint(fake))
