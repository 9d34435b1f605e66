"""Draws a model's Plans: as a self-contained page to explore, or as a picture."""

import base64
import hashlib
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from rewriter.plan.graph import Line, NearMiss, Site, dotted
from rewriter.plan.model import ModelPlan
from rewriter.reports.boxes import Side, boxes_of
from rewriter.reports.figures import Figure, Mark, figures_of
from rewriter.reports.layout import Drawing, lay_out
from rewriter.reports.operands import captions, operands_of
from rewriter.reports.report import build_report
from rewriter.reports.split import in_a_sentence
from rewriter.reports.table import fold, printable, short

# A dark and a light shade for each op. Amber is left for near misses.
_PALETTE = [
    ("#6d3fd1", "#ede6fd"),
    ("#0b7285", "#d9f3f7"),
    ("#c2255c", "#fde4ee"),
    ("#1c5fd0", "#e0ebfe"),
    ("#237a3b", "#def5e3"),
    ("#c2410c", "#fee9dc"),
    ("#9c2bb0", "#f8e3fb"),
    ("#5c6f0c", "#eef4d2"),
]


def as_page(plan: ModelPlan, stage: str, measured: Mapping[str, Any] | None = None) -> str:
    figures, script = figures_of(plan, stage), _asset("page.js")
    busiest = max(figures, key=lambda figure: len(figure.marks) * len(figure.regions), default=None)
    operands = {figure: operands_of(figure) for figure in figures}
    return render(
        "page.html.jinja",
        **_picture(plan, stage, figures),
        start=busiest.key if busiest else "report",
        operands=operands,
        captions={mark: text for own in operands.values() for mark, text in captions(own).items()},
        links=dict(reversed(list(_links(figures)))),
        measured=measured,
        errors=_errors(measured["sites"], figures) if measured else {},
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def as_svg(plan: ModelPlan, stage: str) -> str:
    return render("picture.svg.jinja", **_picture(plan, stage, figures_of(plan, stage)))


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(**values)


def _picture(plan: ModelPlan, stage: str, figures: Sequence[Figure]) -> dict[str, Any]:
    """The values that the page and the picture share."""
    report = build_report(plan)
    ops = {*report.counts, *(site.op for figure in figures for site in figure.plan.matches)}
    return {
        "model": plan.name,
        "stage": stage,
        "report": report,
        "figures": figures,
        "drawings": {x: {"before": _drawing(x, "before"), "after": _drawing(x, "after")} for x in figures},
        "colors": dict(zip(sorted(ops), cycle(_PALETTE))),
    }


def _drawing(figure: Figure, side: Side) -> Drawing:
    nodes, piece = getattr(figure, side), figure.piece
    if piece and not piece.number == piece.of > 1:  # its results go to Python, and not out of the region
        nodes = [replace(node, label="graph break") if node.kind == "output" else node for node in nodes]
    return lay_out(boxes_of(nodes, figure.marks, side))


def _rows(figure: Figure, record: Site | NearMiss) -> list[tuple[str, str, str]]:
    """The op, module and source that the report gives it in each of the like blocks."""
    return [(record.op, dotted(region, record.module), record.source) for region in figure.regions]


def _links(figures: Sequence[Figure]) -> Iterator[tuple[tuple[str, str, str], str]]:
    """Where a row of the report leads. A fallback has only a module."""
    for figure in figures:
        yield from ((("", region, ""), f"#view={figure.key}") for region in figure.regions)
        for mark in figure.marks:
            for record in filter(None, [mark.record, mark.fusion]):
                yield from ((row, f"#view={figure.key}&site={mark.key}") for row in _rows(figure, record))


def _errors(checks: Iterable[Mapping[str, Any]], figures: Sequence[Figure]) -> dict[Mark, Mapping[str, Any]]:
    """For each match, the worst that `verify` found in any of the like blocks."""
    found = defaultdict(list)
    for check in checks:
        found[check["op"], check["module"], check["source"]].append(check)
    worst = {}
    for figure in figures:
        for mark in figure.marks:
            if own := [check for key in _rows(figure, mark.record) for check in found[key]]:
                worst[mark] = max(own, key=lambda check: (not check["ok"], check["kernel_error"]))
    return worst


def _grouped(records: Iterable[Any], *fields: str) -> list[tuple[list[Any], list[str]]]:
    """The sets of records that agree in `fields`, each with its folded modules."""
    groups: dict[str, list[Any]] = {}
    for record in records:
        groups.setdefault(repr([getattr(record, field) for field in fields]), []).append(record)
    return [(group, fold(record.module for record in group)) for group in groups.values()]


def _calls(nodes: Sequence[Line]) -> Counter[str]:
    """The operators of a graph, without its inputs, weights and sizes. The page counts only these as nodes."""
    return Counter(node.label for node in nodes if node.kind in ("call", "view", "op"))


def _dedented(lines: Sequence[str]) -> list[str]:
    return textwrap.dedent("\n".join(lines).expandtabs(4)).split("\n")


def _asset(name: str) -> Markup:
    return Markup(_LOADER.get_source(_TEMPLATES, name)[0])


def _visible(value: Any) -> Any:
    """Autoescape leaves control characters in, which XML forbids and a browser hides."""
    is_plain = not isinstance(value, str) or isinstance(value, Markup) or value.isprintable()
    return value if is_plain else printable(value).plain


_LOADER = PackageLoader("rewriter.reports", "assets")
_TEMPLATES = Environment(
    loader=_LOADER,
    autoescape=True,
    finalize=_visible,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.globals.update(asset=_asset)
_TEMPLATES.filters.update(split_in_a_sentence=in_a_sentence)
_TEMPLATES.filters.update(short=short, grouped=_grouped, calls=_calls, dedented=_dedented)
