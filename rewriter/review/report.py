"""The event log of a model, as a user reads it: by site, with full module names."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from rewriter.capture.region import Region
from rewriter.capture.session import Session
from rewriter.engine.log import Lowered, Refused, Rewritten
from rewriter.review.table import as_text

_Event = TypeVar("_Event", Lowered, Rewritten, Refused)


@dataclass(frozen=True)
class Site:
    op: str
    module: str
    source: str
    kernel: str
    declined: Mapping[str, str]


@dataclass(frozen=True)
class NearMiss:
    op: str
    module: str
    source: str
    reason: str


@dataclass(frozen=True)
class Note:
    module: str
    kind: str
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    platform: str
    backend: str
    matches: Sequence[Site]
    near_misses: Sequence[NearMiss]
    tuned: Sequence[Site]  # operators outside any op, such as linears, for which the platform has kernels
    fallbacks: Sequence[Note]  # what could not be captured or compiled
    untouched: Sequence[Note]  # what runs as written by design

    @property
    def counts(self) -> Counter[str]:
        return Counter(sorted(site.op for site in self.matches))

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"version": 1, "platform": self.platform, "counts": dict(self.counts), **asdict(self)}

    def __repr__(self) -> str:
        return as_text(self)


def build_report(session: Session) -> Report:
    regions = session.regions
    graphs = [graph for region in regions for run in region.log.runs for graph in run]
    platforms = [graph.platform for graph in graphs if graph.platform]
    backends = [graph.backend for graph in graphs if graph.backend]

    def sites(kind: type[Lowered]) -> list[Site]:
        events = (found for region in regions for found in _distinct(region, kind))
        return [Site(e.op, module, e.place.source, e.kernel, dict(e.declined)) for module, e in events]

    misses = (found for region in regions for found in _distinct(region, Refused))
    return Report(
        platform=platforms[-1] if platforms else session.options.platform_for(session.model.parameters()).name,
        backend=backends[-1] if backends else "",
        matches=sites(Rewritten),
        near_misses=[NearMiss(e.op, module, e.place.source, e.reason) for module, e in misses],
        tuned=sites(Lowered),
        fallbacks=[Note(r.path, f.kind, f.reason) for r in regions for f in r.log.fallbacks],
        untouched=list(_untouched(session)),
    )


def _distinct(region: Region, kind: type[_Event]) -> list[tuple[str, _Event]]:
    """Each site once, however many variants of the region were compiled, as its latest variant has it."""
    latest = {}
    for run in list(region.log.runs):
        seen: Counter[Any] = Counter()
        for event in (event for graph in run for event in reversed(graph.of(kind))):
            seen[event.op, event.place] += 1
            latest[event.op, event.place, seen[event.op, event.place]] = event
    return [(".".join(filter(None, [region.path, e.place.module])), e) for e in latest.values()]


def _untouched(session: Session) -> Iterator[Note]:
    for path in session.glue:
        yield Note(path, "glue", "its own code, between the blocks, stays Python and is not searched")
    for region in session.regions:
        if region.matchless:
            yield Note(region.path, "no match", "it holds no match")
        elif not region.log.runs and not region.log.fallbacks:
            yield Note(region.path, "not called", "it has not been called")
        elif not any(region.log.runs) and not region.log.fallbacks:
            yield Note(region.path, "no graph", "Dynamo captured nothing in it, or is turned off")
