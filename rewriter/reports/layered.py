"""Arranges a directed graph in rows, with few crossings and straight chains.

Graphviz is a compiled package. The pure-Python grandalf and pyelk draw a block twice as wide, or through its boxes.
"""

from bisect import bisect, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import pairwise
from random import Random

_GAP, _SWEEPS, _NUDGES = 14, 24, 20


@dataclass(eq=False)
class Spot:
    """A box, or with no size the place where an edge passes a row."""

    width: int = 0
    height: int = 0
    row: int = 0
    rank: int = 0  # the position in its row
    x: int = 0  # the centre
    above: dict["Spot", int] = field(default_factory=dict)  # the linked spots, and how hard each pulls
    below: dict["Spot", int] = field(default_factory=dict)


Rows = list[list[Spot]]


def arrange(boxes: Sequence[Spot], links: Sequence[tuple[Spot, Spot, int]]) -> tuple[Rows, list[list[Spot]]]:
    """The rows, and the spots along each link from the top down. Where links form a cycle, some are turned round."""
    turn: dict[Spot, int] = {}
    sources: dict[Spot, list[Spot]] = {box: [] for box in boxes}
    for source, target, _ in links:
        sources[target].append(source)
    while waiting := [box for box in boxes if box not in turn]:
        turn[next((box for box in waiting if all(s in turn for s in sources[box])), waiting[0])] = len(turn)
    downward = [(a, b, pull) if turn[a] < turn[b] else (b, a, pull) for a, b, pull in links]
    for upper, lower, pull in downward:
        upper.below[lower] = lower.above[upper] = pull
    for box in turn:
        box.row = max((upper.row + 1 for upper in box.above), default=0)
    for box in reversed(turn):  # sinks towards its users, unless that makes the edges longer
        if box.below and sum(box.below.values()) >= sum(box.above.values()):
            box.row = min(lower.row for lower in box.below) - 1
        box.above, box.below = {}, {}

    paths = [[a, *(Spot(row=row) for row in range(a.row + 1, b.row)), b] for a, b, _ in downward]
    for path, (_, _, pull) in zip(paths, links, strict=True):
        for upper, lower in pairwise(path):
            upper.below[lower] = lower.above[upper] = pull
    rows: Rows = [[] for _ in range(max(box.row for box in boxes) + 1)]
    for spot in dict.fromkeys([*boxes, *(spot for path in paths for spot in path)]):
        rows[spot.row].append(spot)
    rows = _ranked(min(_orders(rows), key=_crossings))
    _place(rows)
    return rows, paths


def _ranked(rows: Rows) -> Rows:
    for row in rows:
        for rank, spot in enumerate(row):
            spot.rank = rank
    return rows


def _orders(rows: Rows) -> Iterator[Rows]:
    """Sweeps down and up, sorting each row by the mean rank of its links to the row before."""
    chance = Random(0)
    for sweep in range(_SWEEPS):
        is_down = sweep % 2 == 0
        shake = 3 if sweep % 6 < 2 <= sweep else 0  # now and then, to get out of a local minimum
        for row in rows if is_down else reversed(rows):
            links = {spot: spot.above if is_down else spot.below for spot in row}
            means = {spot: _mean(near) + shake * chance.random() for spot, near in links.items() if near}
            moved = iter(sorted(means, key=means.__getitem__))
            row[:] = [next(moved) if spot in means else spot for spot in row]
            _ranked([row])
        yield [list(row) for row in rows]


def _mean(near: dict[Spot, int]) -> float:
    return sum(spot.rank * pull for spot, pull in near.items()) / sum(near.values())


def _crossings(rows: Rows) -> int:
    count = 0
    for row in rows:
        ends: list[int] = []
        for end in (end for spot in row for end in sorted(lower.rank for lower in spot.below)):
            count += len(ends) - bisect(ends, end)
            insort(ends, end)
    return count


def _place(rows: Rows) -> None:
    """Joins chains into columns that share an x. Joins never cross, so the columns have a left-to-right order."""
    head = {spot: spot for row in rows for spot in row}
    for row in rows:  # passing edges join first, so that long edges stay straight
        joins: list[tuple[Spot, Spot]] = []
        for a, b in sorted(((up, s) for s in row for up in s.above), key=lambda link: link[0].width + link[1].width):
            rivals = [pull for s, pull in [*a.below.items(), *b.above.items()] if s not in (a, b) and s.width]
            # A column is as wide as its widest box, so only a hard pull joins unlike widths.
            is_chain = a.below[b] > max(rivals, default=0) and abs(a.width - b.width) <= 40 * a.below[b]
            if (
                is_chain
                and bool(a.width) == bool(b.width)
                and all((a.rank - c.rank) * (b.rank - d.rank) > 0 for c, d in joins)
            ):
                joins.append((a, b))
                head[b] = head[a]
    left: dict[Spot, dict[Spot, int]] = {column: {} for column in head.values()}  # the least distances
    right: dict[Spot, dict[Spot, int]] = {column: {} for column in left}
    for a, b in (pair for row in rows for pair in pairwise(row)):
        room = max((a.width + b.width) // 2 + _GAP, left[head[b]].get(head[a], 0))
        left[head[b]][head[a]] = right[head[a]][head[b]] = room
    pulls: dict[Spot, list[tuple[Spot, int]]] = {column: [] for column in left}
    for spot, column in head.items():
        pulls[column] += [(head[s], pull) for s, pull in (spot.above | spot.below).items() if head[s] is not column]
    columns = list(TopologicalSorter(left).static_order())
    low: dict[Spot, int] = {}
    high: dict[Spot, int] = {}
    for a, b in zip(columns, reversed(columns), strict=True):
        low[a] = max((low[other] + room for other, room in left[a].items()), default=0)
        high[b] = min((high[other] - room for other, room in right[b].items()), default=0)
    for column in columns:  # halfway between packed left and packed right; then each slides towards its links
        column.x = (low[column] + high[column]) // 2
    for column in [*reversed(columns), *columns] * _NUDGES:
        if near := pulls[column]:
            wish = round(sum(other.x * pull for other, pull in near) / sum(pull for _, pull in near))
            wish = min([wish, *(other.x - room for other, room in right[column].items())])
            column.x = max([wish, *(other.x + room for other, room in left[column].items())])
    for spot, column in head.items():
        spot.x = column.x
