"""One report for all the components of a pipeline."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rewriter.plan.calibration import Calibration
from rewriter.plan.calls import Calls
from rewriter.reports.report import Component, Report
from rewriter.reports.summary import in_words

_MAIN = "transformer"  # its regions' names need no prefix


def merged(reports: Mapping[str, Report], kinds: Mapping[str, str]) -> Report:
    """`reports` are those of the optimized components, and `kinds` the classes of all."""
    if "" in reports:
        return reports[""]
    every = list(reports.values())
    first = next((report for report in every if report.backend), every[0])
    lists: dict[str, Any] = {
        field: [replace(x, component=name) for name, report in reports.items() for x in getattr(report, field)]
        for field in {field for report in every for field, value in vars(report).items() if _holds_records(value)}
    }
    return replace(
        first,
        **lists,
        operators={
            stage: dict(sum((Counter(report.operators[stage]) for report in every), Counter()).most_common())
            for stage in first.operators
        },
        as_written=[_full(name, path) for name, report in reports.items() for path in report.as_written],
        split=[_full(name, path) for name, report in reports.items() for path in report.split],
        ranks=max(report.ranks for report in every),
        pieces={_full(name, path): x for name, report in reports.items() for path, x in report.pieces.items()},
        calibration=_calibration([report.calibration for report in every if report.calibration]),
        calls=sum((_calls(name, report.calls) for name, report in reports.items()), Calls()),
        components=[_component(name, kind, reports.get(name)) for name, kind in kinds.items()],
    )


def _calls(component: str, calls: Calls) -> Calls:
    return replace(calls, causes=[replace(x, component=component) for x in calls.causes])


def _calibration(each: Sequence[Calibration]) -> Calibration | None:
    computed, forecast = sum(x.computed_calls for x in each), sum(x.forecast_calls for x in each)
    return replace(each[0], computed_calls=computed, forecast_calls=forecast) if each else None


def _holds_records(value: object) -> bool:
    return isinstance(value, list) and any(hasattr(item, "component") for item in value)


def _full(component: str, path: str) -> str:
    return path if component == _MAIN else f"{component}.{path}".rstrip(".")


def _component(name: str, kind: str, report: Report | None) -> Component:
    if report is None:
        return Component(name, kind, False, {}, f'it is left as written; list {name!r} in `components`, or give "all"')
    has_run = report.compiles or report.matches or report.fallbacks
    remark = in_words(report.counts) if has_run else "it is optimized, and nothing in it has been compiled yet"
    return Component(name, kind, True, dict(report.counts), remark)
