"""The `.json` export: the report together with its graphs."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from rewriter.plan.model import ModelPlan
from rewriter.reports.figures import Figure, Mark, figures_of
from rewriter.reports.report import build_report

_NODE = ("name", "kind", "label", "inputs", "constants", "type", "module", "source")


def as_document(plan: ModelPlan, stage: str, measured: Mapping[str, Any] | None = None) -> dict[str, Any]:
    graphs = list(map(_graph, figures_of(plan, stage)))
    return {**build_report(plan).to_dict(), "model": plan.name, "stage": stage, "graphs": graphs, "measured": measured}


def _graph(figure: Figure) -> dict[str, Any]:
    fusions = figure.plan.fusions
    return {
        "title": figure.title,
        "regions": figure.regions,
        "before": [_fields(line, *_NODE) for line in figure.before],
        "after": [_fields(line, *_NODE) for line in figure.after],
        "matches": [
            {
                **_mark(mark, "kernel", "declined", "approximation", "seconds"),
                "after": [line.name for line in mark.after],
                "fusion": fusions.index(mark.fusion) if mark.fusion else None,
            }
            for mark in figure.marks
            if mark.is_match
        ],
        "near_misses": [_mark(mark, "reason") for mark in figure.marks if not mark.is_match],
        "fusions": [_fields(group, "op", "kernel", "seconds", "module", "source") for group in fusions],
        "piece": asdict(figure.piece) if figure.piece else None,
    }


def _mark(mark: Mark, *names: str) -> dict[str, Any]:
    code, *more_code = map(asdict, mark.excerpts())
    located = _fields(mark.record, "op", "module", "source", *names)
    return {**located, "code": code, "more_code": more_code, "before": list(dict.fromkeys(mark.record.nodes))}


def _fields(record: object, *names: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}
