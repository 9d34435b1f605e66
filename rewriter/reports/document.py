"""The report together with its graphs: the `.json` export, and what the page and the picture are drawn from."""

import linecache
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rewriter.plan.graph import Line, NearMiss, Place, Plan, Site
from rewriter.plan.model import ModelPlan
from rewriter.reports.report import build_report
from rewriter.reports.table import fold

_CONTEXT, _NEARBY = 2, 8  # lines of source


def distinct_graphs(plan: ModelPlan, stage: str) -> dict[Plan, list[str]]:
    """Each graph once, with the regions that run it."""
    users: dict[Plan, dict[str, None]] = {}
    for part in plan.parts:
        for graph in (graph for run in plan.runs_of(part) for graph in run):
            if (part.is_block or graph.matches or graph.near_misses) and {stage, "normalized"} <= graph.listings.keys():
                users.setdefault(graph, {})[part.path] = None
    return {graph: list(paths) for graph, paths in users.items()}


def describe(plan: ModelPlan, stage: str, measured: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """`measured` is what `verify` found, as its JSON."""
    pieces = dict(_pieces(plan))
    graphs = [
        {**_graph(graph, regions, stage), "piece": pieces.get(graph)}
        for graph, regions in distinct_graphs(plan, stage).items()
    ]
    return {**build_report(plan).to_dict(), "model": plan.name, "stage": stage, "graphs": graphs, "measured": measured}


def _pieces(plan: ModelPlan) -> Iterator[tuple[Plan, dict[str, Any]]]:
    """Each graph of a region that has a graph break, with its place among that region's."""
    for part in plan.parts:
        if why := part.graph_break:
            for run in plan.runs_of(part):
                for number, graph in enumerate(run := list(dict.fromkeys(run)), 1):
                    yield graph, {"number": number, "of": len(run), "reason": why.reason}


def _graph(graph: Plan, regions: list[str], stage: str) -> dict[str, Any]:
    before, after = graph.listings["normalized"], graph.listings[stage]
    places = {line.name: line.place for line in before if line.op == "call_function" and line.kind != "size"}
    return {
        "title": ", ".join(fold(regions)),
        "regions": regions,
        "before": list(map(_node, before)),
        "after": list(map(_node, after)),
        "matches": [
            {
                **_located(site, places),
                "kernel": site.kernel,
                "declined": site.declined,
                "approximation": site.approximation,
                "after": _made_for(site, position, after),
                "seconds": site.seconds,
                "fusion": next((index for index, x in enumerate(graph.fusions) if position in x.members), None),
            }
            for position, site in enumerate(graph.matches)
        ],
        "near_misses": [{**_located(miss, places), "reason": miss.reason} for miss in graph.near_misses],
        "fusions": [{"op": x.op, "kernel": x.kernel, "seconds": x.seconds, **asdict(x.place)} for x in graph.fusions],
    }


def _located(site: Site | NearMiss, places: Mapping[str, Place]) -> dict[str, Any]:
    """`code` has the site's own line, and `more_code` its lines that lie elsewhere."""
    sources = [site.place.source, *(places[name].source for name in site.nodes if name in places)]
    file, _, line = site.place.source.rpartition(":")
    excerpts = sorted(_excerpts(sources), key=lambda x: x["file"] != file or int(line) not in x["marked"])
    return {
        "op": site.op,
        "module": site.place.module,
        "source": site.place.source,
        "code": excerpts[0],
        "more_code": excerpts[1:],
        "before": list(dict.fromkeys(site.nodes)),
    }


def _excerpts(sources: Sequence[str]) -> Iterator[dict[str, Any]]:
    runs: list[tuple[str, list[int]]] = []
    for file, line in sorted({(file, int(line)) for file, _, line in (source.rpartition(":") for source in sources)}):
        if runs and runs[-1][0] == file and line - runs[-1][1][-1] <= _NEARBY:
            runs[-1][1].append(line)
        else:
            runs.append((file, [line]))
    for file, marked in runs:
        first = max(marked[0] - _CONTEXT, 1)
        lines = [text.rstrip() for text in linecache.getlines(file)[first - 1 : marked[-1] + _CONTEXT]]
        yield {"file": file, "first_line": first, "lines": lines, "marked": marked}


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
