"""Each distinct graph before and after a stage, with the nodes of its matches and near misses. Exports show these."""

import linecache
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from rewriter.plan.graph import Group, Line, NearMiss, Plan, Site
from rewriter.plan.model import ModelPlan
from rewriter.reports.table import fold

_CONTEXT, _NEARBY = 2, 8  # lines of source


@dataclass(frozen=True)
class Piece:
    """A graph's place among those of a region that has a graph break."""

    number: int
    of: int
    reason: str


@dataclass(frozen=True)
class Excerpt:
    file: str
    first_line: int
    lines: list[str]
    marked: list[int]


@dataclass(frozen=True, eq=False)
class Mark:
    """The nodes of a match or a near miss on either side. A reader can select it."""

    key: str  # unique in the export, and never the user's text
    record: Site | NearMiss
    before: list[Line]
    after: list[Line]
    fusion: Group | None

    @property
    def is_match(self) -> bool:
        return isinstance(self.record, Site)

    @property
    def is_fused(self) -> bool:
        """Whether `after` ends in the op itself, which depends on the stage."""
        return bool(self.after) and self.after[-1].kind == "op"

    def excerpts(self) -> list[Excerpt]:
        """All its source lines. The first holds the record's own."""
        sources = [line.source for line in self.before if line.op == "call_function" and line.kind != "size"]
        file, _, line = self.record.source.rpartition(":")
        found = _excerpts([self.record.source, *sources])
        return sorted(found, key=lambda x: x.file != file or int(line) not in x.marked)


@dataclass(frozen=True, eq=False)
class Figure:
    key: str
    plan: Plan
    regions: list[str]  # that run it
    before: list[Line]
    after: list[Line]
    piece: Piece | None

    @property
    def title(self) -> str:
        return ", ".join(fold(self.regions))

    @cached_property
    def marks(self) -> list[Mark]:
        """Matches, then near misses, each in the order in which they run."""
        positions = {line.name: position for position, line in enumerate(self.before)}
        fusions = {self.plan.matches[member]: group for group in self.plan.fusions for member in group.members}

        def end(record: Site | NearMiss) -> int:
            return max((positions.get(name, 0) for name in record.nodes), default=0)

        def mark(key: str, record: Site | NearMiss) -> Mark:
            # A rule can match what another rule made, which is in neither graph.
            before = [self.before[positions[name]] for name in dict.fromkeys(record.nodes) if name in positions]
            if isinstance(record, NearMiss):
                return Mark(key, record, before, [], None)
            return Mark(key, record, before, self._made_for(record), fusions.get(record))

        records: list[Site | NearMiss] = [*sorted(self.plan.matches, key=end), *sorted(self.plan.near_misses, key=end)]
        return [mark(f"{self.key}-{index}", record) for index, record in enumerate(records)]

    def _made_for(self, site: Site) -> list[Line]:
        """The nodes that stand for a site: its own, and the new ones that lead up to its result."""
        position = self.plan.matches.index(site)
        own = [line for line in self.after if line.origin in site.nodes[-1:]]
        found = {line.name for line in own or [line for line in self.after if position in line.sites]}
        inner = {line.name for line in self.after if line.origin in (None, *site.nodes) and line.op != "placeholder"}
        for line in reversed(self.after):
            if line.name in found:
                found |= inner.intersection(line.inputs)
        return [line for line in self.after if line.name in found]


def figures_of(plan: ModelPlan, stage: str) -> list[Figure]:
    regions: dict[Plan, list[str]] = {}
    for part in plan.parts:
        for graph in dict.fromkeys(part.graphs):
            if (part.is_block or graph.matches or graph.near_misses) and {stage, "normalized"} <= graph.listings.keys():
                regions.setdefault(graph, []).append(part.path)
    pieces = dict(_pieces(plan))
    return [
        Figure(f"g{index}", graph, paths, graph.listings["normalized"], graph.listings[stage], pieces.get(graph))
        for index, (graph, paths) in enumerate(regions.items())
    ]


def _pieces(plan: ModelPlan) -> Iterator[tuple[Plan, Piece]]:
    for part in plan.parts:
        if why := part.graph_break:
            for run in map(dict.fromkeys, part.runs):
                for number, graph in enumerate(run, 1):
                    yield graph, Piece(number, len(run), why.reason)


def _excerpts(sources: Sequence[str]) -> Iterator[Excerpt]:
    runs: list[tuple[str, list[int]]] = []
    for file, line in sorted({(file, int(line)) for file, _, line in (source.rpartition(":") for source in sources)}):
        if runs and runs[-1][0] == file and line - runs[-1][1][-1] <= _NEARBY:
            runs[-1][1].append(line)
        else:
            runs.append((file, [line]))
    for file, marked in runs:
        first = max(marked[0] - _CONTEXT, 1)
        lines = [text.rstrip() for text in linecache.getlines(file)[first - 1 : marked[-1] + _CONTEXT]]
        yield Excerpt(file, first, lines, marked)
