"""The event log of a model, as a user reads it: by site, with full module names."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

import torch
from rich.console import RenderableType

from rewriter import plugins
from rewriter.capture.hook_chain import stand_ins
from rewriter.capture.region import Region
from rewriter.capture.regions import BLOCK, GLUE, Part, split
from rewriter.capture.session import Session
from rewriter.engine.kernel import PLAIN
from rewriter.engine.log import Fused, GraphLog, Lowered, Refused, Rewritten, Unchecked
from rewriter.platforms.platform import Platform
from rewriter.platforms.registry import platform_named
from rewriter.review.table import as_text, fold, printable, short, table

_COUNTED = {"before": "captured", "after": "fused", "lowered": "lowered"}
_Event = TypeVar("_Event", Lowered, Rewritten, Refused)


@dataclass(frozen=True)
class Site:
    op: str
    module: str
    source: str
    kernel: str
    declined: Mapping[str, str]
    approximation: str  # how the kernel differs from the op, if the user asked for one that does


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
    operators: Mapping[str, Mapping[str, int]]  # calls in the regions: "before", "after" the rules, and "lowered"
    fusions: Sequence[Site] = ()  # groups of matches that run as one kernel
    chip: str = ""
    versions: Mapping[str, str] = field(default_factory=dict)  # of torch, rewriter and the platform's packages
    assumptions: Sequence[str] = ()  # what a preview took for granted
    unchecked: Sequence[Note] = ()  # graphs whose first call could not be compared with the original's
    as_written: Sequence[str] = ()  # regions that were to be rewritten, and run as written now

    @property
    def counts(self) -> Counter[str]:
        return Counter(sorted(site.op for site in self.matches))

    def lost_since(self, earlier: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
        """The ops with fewer sites than in an earlier `to_dict()`, each with its count then and now."""
        return {op: (then, self.counts[op]) for op, then in earlier["counts"].items() if self.counts[op] < then}

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"version": 1, "platform": self.platform, "counts": dict(self.counts), **asdict(self)}

    def parts(self) -> Iterator[RenderableType]:
        """What a terminal shows."""
        counts = ", ".join(f"{count} {op}" for op, count in self.counts.items()) or "no matches"
        backend = f" with {self.backend}" if self.backend else ""
        rest = f"; running as written: {', '.join(fold(self.as_written))}" if self.as_written else ""
        yield printable(f"On {self.platform}{backend}: {counts}{rest}")
        versions = ", ".join(f"{package} {version}" for package, version in self.versions.items())
        yield printable(f"Chip: {self.chip}, with {versions}" if self.chip else f"With {versions}")
        yield from (printable(f"Assumed: {assumption}") for assumption in self.assumptions)
        before, after, lowered = (sum(counts.values()) for counts in self.operators.values())
        yield f"Operators: {before} before, {after} after the rules, {lowered} once lowered"
        matches = sorted(self.matches, key=lambda site: site.op)
        yield from table("Matches", ["op", "kernel", "source"], matches, _with_kernel)
        yield from table("Fusions", ["group", "kernel", "source"], self.fusions, _with_kernel)
        misses = self.near_misses
        yield from table("Near misses", ["op", "reason", "source"], misses, lambda m: (m.op, m.reason, short(m.source)))
        inexact = [site for site in matches if site.approximation]
        yield from table("Approximations", ["kernel", "computes"], inexact, lambda s: (s.kernel, s.approximation))
        tuned = [site for site in self.tuned if site.kernel != PLAIN]
        yield from table("Tuned operators", ["op", "kernel"], tuned, lambda s: (s.op, s.kernel))
        declined = [
            Note(s.module, f"{s.op}: {k}", why) for s in (*matches, *self.tuned) for k, why in s.declined.items()
        ]
        for title, column, notes in [
            ("Declined kernels", "kernel", declined),
            ("Graph breaks and fallbacks", "kind", self.fallbacks),
            ("Not checked", "kind", self.unchecked),
            ("Runs as written", "kind", self.untouched),
        ]:
            yield from table(title, [column, "reason"], notes, lambda note: (note.kind, note.reason))

    def __repr__(self) -> str:
        return as_text(self.parts())


def _with_kernel(site: Site) -> tuple[str, ...]:
    return site.op, site.kernel, short(site.source)


def build_report(session: Session) -> Report:
    present = {id(module) for module in session.model.modules()}
    regions = [region for region in session.regions if id(region.module) in present and _is_reached(region)]
    for region in regions:
        region.drop_outdated_runs()
    strays = list(_strays(session, regions))
    graphs = [graph for region in regions for run in region.log.current for graph in run]
    platform = _platform(session, graphs)
    machine = platform.machine(session.options.target)
    backends = [graph.backend for graph in graphs if graph.backend]

    def sites(kind: type[Lowered]) -> list[Site]:
        events = (found for region in regions for found in _distinct(region, kind))
        return [Site(e.op, module, e.place.source, e.kernel, dict(e.declined), e.approximation) for module, e in events]

    lost_blocks = [note for note, is_block in strays if is_block]
    misses = (found for region in regions for found in _distinct(region, Refused))
    return Report(
        platform=platform.name,
        backend=backends[-1] if backends else "",
        matches=sites(Rewritten),
        near_misses=[NearMiss(e.op, module, e.place.source, e.reason) for module, e in misses],
        tuned=sites(Lowered),
        fallbacks=[*(Note(r.path, f.kind, f.reason) for r in regions for f in r.log.fallbacks), *lost_blocks],
        untouched=[*_untouched(session, regions), *(note for note, is_block in strays if not is_block)],
        operators={name: _operators(regions, snapshot) for name, snapshot in _COUNTED.items()},
        fusions=sites(Fused),
        chip=machine.chip,
        versions={**plugins.versions("rewriter"), "torch": str(torch.__version__), **machine.versions},
        assumptions=list(machine.assumptions),
        unchecked=list(dict.fromkeys(note for region in regions for note in _unchecked(region))),
        as_written=[*(r.path for r in regions if _has_fallen_back(r)), *(note.module for note in lost_blocks)],
    )


def _is_reached(region: Region) -> bool:
    """Whether a call of its module gets to it. Something else in its `forward` counts once it has passed a call on."""
    wrapper = vars(region.module).get("forward")
    has_passed_on = wrapper is not None and wrapper is region.log.caller
    return not region.installed or region in stand_ins(region.module) or has_passed_on


def _strays(session: Session, regions: Sequence[Region]) -> Iterator[tuple[Note, bool]]:
    """Each part of the model that no region runs any more, or yet, and whether it is a block."""
    known = {id(region.module) for region in session.regions}
    reached = {id(region.module) for region in regions}
    for path, module, role in split(session.model) if session.glue else [Part("", session.model, BLOCK)]:
        if role == GLUE or any(id(inner) in reached for inner in module.modules()):
            continue
        if id(module) not in known and stand_ins(module):
            yield Note(path, "separate", "it is optimized on its own, and has its own report"), False
        else:
            change = "its `forward` was replaced" if id(module) in known else "it was put into the model"
            reason = f"{change} after `optimize`, so it runs as written; call `optimize` again"
            yield Note(path, "replaced", reason), role == BLOCK


def _has_fallen_back(region: Region) -> bool:
    latest = region.log.current[-1] if region.log.current else ()
    has_given_up = bool(latest) and all(graph.has_given_up for graph in latest)
    return not region.matchless and (region.log.ran_as_written or has_given_up)


def _unchecked(region: Region) -> Iterator[Note]:
    for graph in (graph for run in region.log.current for graph in run):
        yield from (Note(region.path, "check", event.reason) for event in graph.of(Unchecked))


def _platform(session: Session, graphs: Sequence[GraphLog]) -> Platform:
    """That of the latest graph, or else that of the weights."""
    names = [graph.platform for graph in graphs if graph.platform]
    return platform_named(names[-1]) if names else session.options.platform_for(session.model.parameters())


def _distinct(region: Region, kind: type[_Event]) -> list[tuple[str, _Event]]:
    """Each site once, however many variants of the region were compiled, as its latest variant has it."""
    latest = {}
    for run in region.log.current:
        seen: Counter[Any] = Counter()
        for event in (event for graph in run for event in reversed(graph.of(kind))):
            key = event.op, getattr(event, "anchor", None) or event.place
            seen[key] += 1
            latest[key, seen[key]] = event
    return [(".".join(filter(None, [region.path, e.place.module])), e) for e in latest.values()]


def _operators(regions: Sequence[Region], snapshot: str) -> dict[str, int]:
    total: Counter[str] = Counter()
    for region in regions:
        for graph in next(reversed(region.log.current), ()):
            total.update(graph.operators.get(snapshot, {}))
    return dict(total.most_common())


def _untouched(session: Session, regions: Sequence[Region]) -> Iterator[Note]:
    for path in session.glue:
        yield Note(path, "glue", "its own code, between the blocks, stays Python and is not searched")
    for region in regions:
        if region.matchless:
            yield Note(region.path, "no match", "; ".join(filter(None, ["it holds no match", region.log.remark])))
        elif not region.log.runs and not region.log.fallbacks:
            yield Note(region.path, "not called", "it has not been called as it is now")
        elif not any(region.log.runs) and not region.log.fallbacks:
            yield Note(region.path, "no graph", "Dynamo captured nothing in it, or is turned off")
