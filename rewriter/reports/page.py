"""Draws a document: as a self-contained page to explore, or as a picture."""

import base64
import hashlib
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from rewriter.reports.boxes import boxes_of
from rewriter.reports.layout import Drawing, lay_out
from rewriter.reports.sites import Data, Site, caption, sites_of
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


@dataclass(frozen=True)
class _Figure:
    key: str
    graph: Data
    sites: list[Site]
    before: Drawing
    after: Drawing

    @property
    def site_count(self) -> int:
        return len(self.sites) * len(self.graph["regions"])

    def fusion_of(self, site: Site) -> Data | None:
        index = site.event.get("fusion")
        return None if index is None else self.graph["fusions"][index]


def as_page(document: Data) -> str:
    script = _asset("page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return _draw("page.html.jinja", document, script=script, script_digest=digest)


def as_svg(document: Data) -> str:
    return _draw("picture.svg.jinja", document)


def _draw(template: str, document: Data, **extra: str) -> str:
    figures = [_figure(f"g{index}", graph) for index, graph in enumerate(document["graphs"])]
    ops = {*document["counts"], *(match["op"] for graph in document["graphs"] for match in graph["matches"])}
    colors = dict(zip(sorted(ops), cycle(_PALETTE)))
    known = {"links": dict(reversed(list(_links(figures)))), "errors": _errors(document, figures)}
    return render(template, document=document, figures=figures, colors=colors, **known, **extra)


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(**values)


def _figure(key: str, graph: Data) -> _Figure:
    sites = sites_of(graph, key)
    before, after = (lay_out(boxes_of(_with_break(graph, side), sites, side)) for side in ("before", "after"))
    return _Figure(key, graph, sites, before, after)


def _with_break(graph: Data, side: str) -> list[Data]:
    """The results of a piece go to Python, and not out of the region."""
    piece = graph.get("piece")
    if not piece or piece["number"] == piece["of"] > 1:
        return graph[side]
    return [{**x, "label": "graph break", "is_break": True} if x["kind"] == "output" else x for x in graph[side]]


def _in_regions(figure: _Figure, module: str) -> list[str]:
    return [".".join(filter(None, [region, module])) for region in figure.graph["regions"]]


def _links(figures: Sequence[_Figure]) -> Iterator[tuple[tuple[str, str, str], str]]:
    """Where a row of the report leads, by its op, module and source. A note has only a module."""
    for figure in figures:
        yield from ((("", region, ""), f"#view={figure.key}") for region in figure.graph["regions"])
        for site in figure.sites:
            for event in filter(None, [site.event, figure.fusion_of(site)]):
                for module in _in_regions(figure, event["module"]):
                    yield (event["op"], module, event["source"]), f"#view={figure.key}&site={site.key}"


def _errors(document: Data, figures: Sequence[_Figure]) -> dict[str, Data]:
    """For each site, the worst that `verify` found in any of the like blocks."""
    found = defaultdict(list)
    for check in (document.get("measured") or {}).get("sites", ()):
        found[check["op"], check["module"], check["source"]].append(check)
    worst = {}
    for figure in figures:
        for site in figure.sites:
            modules = _in_regions(figure, site.event["module"])
            if checks := [x for module in modules for x in found[site.event["op"], module, site.event["source"]]]:
                worst[site.key] = max(checks, key=lambda check: (not check["ok"], check["kernel_error"]))
    return worst


def _grouped(items: Iterable[Data], *fields: str) -> list[tuple[list[Data], list[str]]]:
    """The sets of items that agree in `fields`, each with its folded modules."""
    groups: dict[str, list[Data]] = {}
    for item in items:
        groups.setdefault(repr([item[field] for field in fields]), []).append(item)
    return [(group, fold(item["module"] for item in group)) for group in groups.values()]


def _calls(nodes: Sequence[Data]) -> Counter[str]:
    """What every count of nodes on the page is of."""
    return Counter(node["label"] for node in nodes if node["kind"] in ("call", "view", "op"))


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
_TEMPLATES.filters.update(short=short, grouped=_grouped, calls=_calls, caption=caption, dedented=_dedented)
