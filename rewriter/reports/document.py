"""The report together with its graphs: the `.json` export, and what the page and the picture are drawn from."""

import linecache
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rewriter.plan.graph import Line, NearMiss, Plan, Site
from rewriter.plan.model import ModelPlan
from rewriter.reports.report import build_report
from rewriter.reports.table import fold


def distinct_graphs(plan: ModelPlan, stage: str) -> dict[Plan, list[str]]:
    """Each graph once, with the regions that run it."""
    users: dict[Plan, dict[str, None]] = {}
    for part in plan.parts:
        for graph in (graph for run in plan.runs_of(part) for graph in run):
            if (part.is_block or graph.matches or graph.near_misses) and {stage, "normalized"} <= graph.listings.keys():
                users.setdefault(graph, {})[part.path] = None
    return {graph: list(paths) for graph, paths in users.items()}


def describe(plan: ModelPlan, stage: str) -> dict[str, Any]:
    graphs = [_graph(graph, regions, stage) for graph, regions in distinct_graphs(plan, stage).items()]
    return {**build_report(plan).to_dict(), "model": plan.name, "stage": stage, "graphs": graphs}


def _graph(graph: Plan, regions: list[str], stage: str) -> dict[str, Any]:
    before, after = graph.listings["normalized"], graph.listings[stage]
    return {
        "title": ", ".join(fold(regions)),
        "regions": regions,
        "before": list(map(_node, before)),
        "after": list(map(_node, after)),
        "matches": [
            {
                **_located(site),
                "kernel": site.kernel,
                "declined": site.declined,
                "approximation": site.approximation,
                "after": _made_for(site, position, after),
            }
            for position, site in enumerate(graph.matches)
        ],
        "near_misses": [{**_located(miss), "reason": miss.reason} for miss in graph.near_misses],
    }


def _located(site: Site | NearMiss) -> dict[str, Any]:
    file, _, line = site.place.source.rpartition(":")
    first = max(int(line) - 4, 1)
    return {
        "op": site.op,
        "module": site.place.module,
        "source": site.place.source,
        "code": {
            "first_line": first,
            "lines": [text.rstrip() for text in linecache.getlines(file)[first - 1 : int(line) + 2]],
        },
        "before": list(dict.fromkeys(site.nodes)),
    }


def _made_for(site: Site, position: int, lines: Sequence[Line]) -> list[str]:
    """The nodes that stand for a site: its own, and the new ones that lead up to its result."""
    own = [line for line in lines if line.origin in site.nodes[-1:]]
    found = {line.name for line in own or [line for line in lines if position in line.sites]}
    inner = {line.name for line in lines if line.origin in (None, *site.nodes) and line.op != "placeholder"}
    for line in reversed(lines):
        if line.name in found:
            found |= inner.intersection(line.inputs)
    return [line.name for line in lines if line.name in found]


def _node(line: Line) -> dict[str, Any]:
    shown = {key: getattr(line, key) for key in ("name", "kind", "label", "inputs", "constants", "type")}
    return {**shown, **asdict(line.place)}
