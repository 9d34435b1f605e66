"""A model's Plans as a user reads them: by site, with full module names."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rich.console import RenderableType

from rewriter.plan.graph import FIRST_CALL, PLAIN, Plan
from rewriter.plan.model import ModelPlan
from rewriter.plan.precision import Budget, LinearPrecision
from rewriter.reports.table import as_text, fold, grid, printable, short, table

_ORIGINS = {
    "compiled": "compiled",
    "shared": "traced and shared",
    "cache": "taken from the cache",
    "file": "taken from the file",
}
_COUNTED = {"before": "captured", "after": "fused", "lowered": "lowered"}


@dataclass(frozen=True)
class Site:
    op: str
    module: str
    source: str
    kernel: str
    declined: Mapping[str, str]
    approximation: str  # how the kernel differs from the op, if the user asked for one that does
    component: str = ""  # of a pipeline; `module` is a path within it


@dataclass(frozen=True)
class NearMiss:
    op: str
    module: str
    source: str
    reason: str
    component: str = ""


@dataclass(frozen=True)
class Note:
    module: str
    kind: str
    reason: str
    component: str = ""


@dataclass(frozen=True)
class Compile:
    module: str
    origin: str  # "compiled", "shared", "cache" or "file"
    seconds: float
    cause: str
    not_stored: str
    component: str = ""


@dataclass(frozen=True)
class Component:
    name: str
    kind: str  # its class
    is_optimized: bool
    counts: Mapping[str, int]
    remark: str  # what was done, or how to ask for it


@dataclass(frozen=True, repr=False)
class Report:
    platform: str
    backend: str
    matches: Sequence[Site]
    near_misses: Sequence[NearMiss]
    tuned: Sequence[Site]  # what no rule matched but kernels were offered: linears, and ops inside other ops
    fallbacks: Sequence[Note]  # what could not be captured or compiled
    untouched: Sequence[Note]  # what runs as written by design
    operators: Mapping[str, Mapping[str, int]]  # calls in the regions: "before", "after" the rules, and "lowered"
    fusions: Sequence[Site] = ()  # groups of matches that run as one kernel
    chip: str = ""
    versions: Mapping[str, str] = field(default_factory=dict)  # of torch, rewriter and the platform's packages
    assumptions: Sequence[str] = ()  # what a preview took for granted
    unchecked: Sequence[Note] = ()  # graphs whose first call could not be compared with the original's
    as_written: Sequence[str] = ()  # regions that were to be rewritten, and run as written now
    compiles: Sequence[Compile] = ()
    components: Sequence[Component] = ()  # of a pipeline
    precision: Sequence[LinearPrecision] = ()  # each linear that was considered for 8 bits
    budget: Sequence[Budget] = ()  # one for each model that has a `max_error`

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
        backend = f" with {self.backend}" if self.backend else ""
        rest = f"; running as written: {', '.join(fold(self.as_written))}" if self.as_written else ""
        yield printable(f"On {self.platform}{backend}: {in_words(self.counts)}{rest}")
        versions = ", ".join(f"{package} {version}" for package, version in self.versions.items())
        yield printable(f"Chip: {self.chip}, with {versions}" if self.chip else f"With {versions}")
        yield from (printable(f"Assumed: {assumption}") for assumption in self.assumptions)
        before, after, lowered = (sum(counts.values()) for counts in self.operators.values())
        yield f"Operators: {before} before, {after} after the rules, {lowered} once lowered"
        yield from _summary_of(self.compiles)
        yield from grid(
            "Components", ["name", "class", "result"], [[x.name, x.kind, x.remark] for x in self.components]
        )
        matches = sorted(self.matches, key=lambda site: site.op)
        yield from table("Matches", ["op", "kernel", "source"], matches, _with_kernel)
        yield from table("Fusions", ["group", "kernel", "source"], self.fusions, _with_kernel)
        misses = self.near_misses
        yield from table("Near misses", ["op", "reason", "source"], misses, lambda m: (m.op, m.reason, short(m.source)))
        inexact = [site for site in (*matches, *self.tuned) if site.approximation]
        yield from table("Approximations", ["kernel", "computes"], inexact, lambda s: (s.kernel, s.approximation))
        tuned = [site for site in self.tuned if site.kernel != PLAIN]
        yield from table("Tuned operators", ["op", "kernel"], tuned, lambda s: (s.op, s.kernel))
        declined = [
            Note(s.module, f"{s.op}: {k}", why, s.component)
            for s in (*matches, *self.tuned)
            for k, why in s.declined.items()
        ]
        again = [x for x in self.compiles if x.cause not in ("", FIRST_CALL)]
        yield from table("Compiled again", ["origin", "because"], again, lambda x: (x.origin, x.cause))
        unstored = [Note(x.module, "cache", x.not_stored, x.component) for x in self.compiles if x.not_stored]
        for title, column, notes in [
            ("Declined kernels", "kernel", declined),
            ("Graph breaks and fallbacks", "kind", self.fallbacks),
            ("Not checked", "kind", self.unchecked),
            ("Not cached", "kind", unstored),
            ("Runs as written", "kind", self.untouched),
        ]:
            yield from table(title, [column, "reason"], notes, lambda note: (note.kind, note.reason))

    def __repr__(self) -> str:
        return as_text(self.parts())


def in_words(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {op}" for op, count in counts.items()) or "no matches"


def _summary_of(compiles: Sequence[Compile]) -> Iterator[str]:
    parts = []
    for origin, words in _ORIGINS.items():
        if seconds := [x.seconds for x in compiles if x.origin == origin]:
            parts.append(f"{len(seconds)} {words} in {sum(seconds):.1f} s")
    if parts:
        yield f"Graphs: {', '.join(parts)}"


def _with_kernel(site: Site) -> tuple[str, ...]:
    return site.op, site.kernel, short(site.source)


def build_report(plan: ModelPlan) -> Report:
    ran = [(part.path, graph) for part in plan.parts for run in plan.runs_of(part) for graph in run]
    backends = [graph.backend for _, graph in ran if graph.backend]
    latest = [graph for part in plan.parts for run in plan.runs_of(part)[-1:] for graph in run]

    def sites(of: Callable[[Plan], Sequence[Any]]) -> list[Site]:
        found = _distinct(plan, of)
        return [Site(s.op, module, s.place.source, s.kernel, dict(s.declined), s.approximation) for module, s in found]

    misses = _distinct(plan, lambda graph: graph.near_misses)
    return Report(
        platform=plan.platform,
        backend=backends[-1] if backends else "",
        matches=sites(lambda graph: graph.matches),
        near_misses=[NearMiss(miss.op, module, miss.place.source, miss.reason) for module, miss in misses],
        tuned=sites(lambda graph: graph.other_sites),
        fallbacks=[Note(part.path, why.kind, why.reason) for part in plan.parts for why in part.fallbacks],
        untouched=[
            Note(part.path, part.untouched.kind, part.untouched.reason) for part in plan.parts if part.untouched
        ],
        operators={name: _operators(latest, snapshot) for name, snapshot in _COUNTED.items()},
        fusions=sites(lambda graph: graph.fusions),
        chip=plan.chip,
        versions=plan.versions,
        assumptions=plan.assumptions,
        unchecked=list(dict.fromkeys(Note(path, "check", why) for path, graph in ran for why in graph.unchecked)),
        as_written=[part.path for part in plan.parts if part.has_fallen_back],
        compiles=[Compile(part.path, **asdict(x)) for part in plan.parts for x in part.compiles],
        precision=plan.precision,
        budget=[plan.budget] if plan.budget else [],
    )


def _distinct(plan: ModelPlan, of: Callable[[Plan], Sequence[Any]]) -> Iterator[tuple[str, Any]]:
    """Each site once, however many variants of its region were compiled, as the latest variant has it."""
    for part in plan.parts:
        latest = {}
        for run in plan.runs_of(part):
            seen: Counter[Any] = Counter()
            for site in (site for graph in run for site in reversed(of(graph))):
                key = site.op, getattr(site, "anchor", None) or site.place
                seen[key] += 1
                latest[key, seen[key]] = site
        yield from ((".".join(filter(None, [part.path, site.place.module])), site) for site in latest.values())


def _operators(graphs: Sequence[Plan], snapshot: str) -> dict[str, int]:
    total: Counter[str] = Counter()
    for graph in graphs:
        total.update(graph.operators.get(snapshot, {}))
    return dict(total.most_common())
