"""Gives boxes their sizes and places, and edges their routes. graphlay does the layered layout."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import graphlay
from rich.cells import cell_len, set_cell_size

from rewriter.exports.boxes import Box
from rewriter.review.table import printable

# Layout time grows steeply with the boxes and with how tangled the edges are. A graph with more is cut into bands.
_MAX_BOXES, _MAX_TANGLE = 400, 4000

_MARGIN = 24
_LINE = 13
_TITLE_CELL, _CAPTION_CELL = 7.3, 6.1  # the widths of a character in graph.css's two monospace fonts
_MAX_CELLS = 34
_OPTIONS = {
    "direction": "topbottom",
    "spacing": {"layer_gap": 22, "node_gap": 16, "dummy_gap": 12, "port_gap": 12, "stub": 9},
    "routing": {"lane_gap": 5},
}
_CAREFUL = {"coords": {"branch_style": "symmetric"}, "compaction": {"mode": "priority"}}
_QUICK = {"coords": {"placement": "brandes_koepf"}, "effort": "fast"}


@dataclass(frozen=True)
class Placed:
    box: Box
    lines: list[str]  # the title, then the captions
    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True)
class Edge:
    sites: list[str]  # the keys of the sites that hold both ends
    points: list[tuple[int, int]]


@dataclass
class Drawing:
    boxes: list[Placed] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    width: int = 2 * _MARGIN
    height: int = _MARGIN
    bands: int = 0


def lay_out(boxes: Sequence[Box]) -> Drawing:
    bands = list(_bands(boxes))
    drawing = Drawing(bands=len(bands))
    for band in bands:
        _add_band(drawing, band, _CAREFUL if len(bands) == 1 else _QUICK)
    return drawing


def _bands(boxes: Sequence[Box]) -> Iterator[list[Box]]:
    """Runs of boxes in program order, each quick to lay out."""
    layers: dict[Box, int] = {}
    users: Counter[Box] = Counter()
    tangle = 0
    for box in boxes:
        sources = [source for source in box.inputs if source in layers]
        layer = max((layers[source] + 1 for source in sources), default=0)
        users.update(sources)
        # An edge costs the layers that it crosses, and the edges that it is routed beside at each end.
        tangle += sum(layer - layers[source] + users[source] + len(sources) for source in sources)
        if len(layers) == _MAX_BOXES or tangle > _MAX_TANGLE:
            yield list(layers)
            layers, layer, tangle = {}, 0, 0
        layers[box] = layer
    if layers:
        yield list(layers)


def _add_band(drawing: Drawing, boxes: Sequence[Box], effort: Mapping[str, object]) -> None:
    index = {box: position for position, box in enumerate(boxes)}
    texts = [_lines(box, [source for source in box.inputs if source not in index]) for box in boxes]
    links = [(source, box) for box in boxes for source in dict.fromkeys(box.inputs) if source in index]
    shared = [[site.key for site in box.sites if site in source.sites] for source, box in links]

    graph = graphlay.Graph()
    for lines in texts:
        width, height = _size(lines)
        graph.node(width=width, height=height)
    for (source, box), sites in zip(links, shared, strict=True):
        graph.edge(index[source], index[box], weight=8 if sites else 1)  # keeps a site's nodes together
    layout = graphlay.layout(graph, options={**_OPTIONS, **effort})

    low, high = layout.bounds["min"], layout.bounds["max"]
    dx, dy = _MARGIN - low["x"], drawing.height - low["y"]
    for box, lines, node in zip(boxes, texts, layout.nodes, strict=True):
        (width, height), center = _size(lines), node["center"]
        x, y = round(center["x"] + dx - width / 2), round(center["y"] + dy - height / 2)
        drawing.boxes.append(Placed(box, lines, x, y, width, height))
    for sites, edge in zip(shared, layout.edges, strict=True):
        drawing.edges.append(Edge(sites, [(round(p["x"] + dx), round(p["y"] + dy)) for p in edge["points"]]))
    drawing.width = max(drawing.width, round(high["x"] + dx) + _MARGIN)
    drawing.height = round(high["y"] + dy) + _MARGIN


def _lines(box: Box, in_earlier_bands: Sequence[Box]) -> list[str]:
    far = ", ".join(source.nodes[-1]["name"] for source in in_earlier_bands)
    return [_clip(printable(line).plain) for line in (box.title, *box.captions, *([f"from {far}"] if far else []))]


def _clip(text: str) -> str:
    return text if cell_len(text) <= _MAX_CELLS else set_cell_size(text, _MAX_CELLS - 1) + "…"


def _size(lines: Sequence[str]) -> tuple[int, int]:
    title, *captions = map(cell_len, lines)
    width = max(title * _TITLE_CELL, max(captions, default=0) * _CAPTION_CELL)
    return 2 * round(width / 2) + 16, _LINE * len(lines) + 9
