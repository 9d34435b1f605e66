"""Gives boxes their sizes and places, and edges their routes. layered.py arranges the rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from rich.cells import cell_len, set_cell_size

from rewriter.reports.boxes import Box
from rewriter.reports.layered import Spot, arrange
from rewriter.reports.table import printable

# Layout time grows steeply with the boxes and with how tangled the edges are. A graph with more is cut into bands.
_MAX_BOXES, _MAX_TANGLE = 400, 4000

_MARGIN = 24
_LINE = 13
_TITLE_CELL, _CAPTION_CELL = 7.3, 6.1  # the widths of a character in graph.css's two monospace fonts
_MAX_CELLS = 34
_STUB, _LANE, _PORT = 11, 5, 12  # from a row to a lane, between lanes, and between arrows into a box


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
    source: Box
    user: Box
    marks: list[str]  # the keys of the marks that hold both ends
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
        _add_band(drawing, band)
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


def _add_band(drawing: Drawing, boxes: Sequence[Box]) -> None:
    inside = set(boxes)
    texts = {box: _lines(box, [source for source in box.inputs if source not in inside]) for box in boxes}
    spots = {box: Spot(*_size(texts[box])) for box in boxes}
    links = [(source, box) for box in boxes for source in dict.fromkeys(box.inputs) if source in inside]
    shared = {(source, box): [mark.key for mark in box.marks if mark in source.marks] for source, box in links}
    # A harder pull keeps a mark's boxes together.
    rows, paths = arrange(list(spots.values()), [(spots[a], spots[b], 8 if shared[a, b] else 1) for a, b in links])

    dx = _MARGIN - min(row[0].x - row[0].width // 2 for row in rows)
    tops, steps = [drawing.height], {}
    for row in rows:
        bottom = tops[-1] + max(spot.height for spot in row)
        lanes = _lanes(row)
        tops.append(bottom + 2 * _STUB + _LANE * max(lanes.values(), default=0))
        for upper in row:
            for lower in upper.below:
                port, y = _port(upper, lower), bottom + _STUB + _LANE * lanes.get(upper, 0)
                steps[upper, lower] = [(upper.x + dx, y), (port + dx, y)] if port != upper.x else []
    for box, spot in spots.items():
        x = spot.x + dx - spot.width // 2
        drawing.boxes.append(Placed(box, texts[box], x, tops[spot.row], spot.width, spot.height))
    for (source, box), path in zip(links, paths, strict=True):
        points = [(path[0].x + dx, tops[path[0].row] + path[0].height)]
        points += [point for pair in pairwise(path) for point in steps[pair]]
        points.append((points[-1][0], tops[path[-1].row]))
        points = points if path[0] is spots[source] else points[::-1]
        drawing.edges.append(Edge(source, box, shared[source, box], points))
    drawing.width = max(drawing.width, max(row[-1].x + row[-1].width // 2 for row in rows) + dx + _MARGIN)
    drawing.height = bottom + _MARGIN


def _port(upper: Spot, lower: Spot) -> int:
    """The x at which an edge enters: straight down if it can, else beside the other edges, in their order."""
    if not lower.width:
        return lower.x
    reach = max(lower.width // 2 - _PORT - 4, 0)  # leaves room for one more before the corner
    if abs(upper.x - lower.x) <= reach:
        return upper.x
    side = 1 if upper.x > lower.x else -1
    offsets = [side * (other.x - lower.x) for other in lower.above]
    queue = sorted(offset for offset in offsets if offset > reach)
    start = max([_PORT // 2 if min(offsets) < 0 else 0, *(at + _PORT for at in offsets if abs(at) <= reach)])
    step = min(_PORT, (lower.width // 2 - start) / len(queue))
    return lower.x + side * round(start + step * queue.index(side * (upper.x - lower.x)))


def _lanes(row: Sequence[Spot]) -> dict[Spot, int]:
    """The lane under the row in which each spot's edges run sideways. Edges share one only if they share a value."""
    ends = {upper: [upper.x, *(_port(upper, lower) for lower in upper.below)] for upper in row}
    spans = {upper: (min(xs), max(xs)) for upper, xs in ends.items() if min(xs) < max(xs)}
    # Of edges that head the same way, the one in front turns first, so that they do not cross.
    waiting = sorted(spans, key=lambda spot: (0, -spot.x) if sum(spans[spot]) > 2 * spot.x else (1, spot.x))
    lanes: dict[Spot, int] = {}
    while waiting:
        # An edge that comes down under another's start has to wait for it to turn, or the two would look like one.
        free = (a for a in waiting if all(abs(x - b.x) > 3 for b in waiting if b is not a for x in ends[a][1:]))
        waiting.remove(spot := next(free, waiting[0]))
        low, high = spans[spot][0] - _PORT, spans[spot][1] + _PORT
        beside = [lane for other, lane in lanes.items() if spans[other][0] < high and low < spans[other][1]]
        lanes[spot] = max(beside, default=-1) + 1
    return lanes


def _lines(box: Box, in_earlier_bands: Sequence[Box]) -> list[str]:
    far = ", ".join(x.title if x.kind == "input" else x.nodes[-1].name for x in dict.fromkeys(in_earlier_bands))
    return [_clip(printable(line).plain) for line in (box.title, *box.captions, *([f"from {far}"] if far else []))]


def _clip(text: str) -> str:
    return text if cell_len(text) <= _MAX_CELLS else set_cell_size(text, _MAX_CELLS - 1) + "…"


def _size(lines: Sequence[str]) -> tuple[int, int]:
    title, *captions = map(cell_len, lines)
    width = max(title * _TITLE_CELL, max(captions, default=0) * _CAPTION_CELL)
    return 2 * round(width / 2) + 16, _LINE * len(lines) + 9
