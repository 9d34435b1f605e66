"""Draws a document: as a self-contained page to explore, or as a picture."""

import base64
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from rewriter.reports.boxes import boxes_of
from rewriter.reports.layout import Drawing, lay_out
from rewriter.reports.sites import Data, Site, sites_of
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
    return render(template, document=document, figures=figures, colors=colors, **extra)


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(**values)


def _figure(key: str, graph: Data) -> _Figure:
    sites = sites_of(graph, key)
    before = lay_out(boxes_of(graph["before"], sites, "before"))
    return _Figure(key, graph, sites, before, lay_out(boxes_of(graph["after"], sites, "after")))


def _grouped(items: Iterable[Data], *fields: str) -> list[tuple[Data, int, list[str]]]:
    """One of each set of items that agree in `fields`, with their number and their folded modules."""
    groups: dict[str, list[Data]] = {}
    for item in items:
        groups.setdefault(repr([item[field] for field in fields]), []).append(item)
    return [(group[0], len(group), fold(item["module"] for item in group)) for group in groups.values()]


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
_TEMPLATES.filters.update(short=short, grouped=_grouped)
