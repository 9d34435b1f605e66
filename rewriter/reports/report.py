"""A model's Plans as a user reads them: by site, with full module names."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rich.console import RenderableType

from rewriter.plan.graph import Plan
from rewriter.plan.model import ModelPlan
from rewriter.plan.precision import Budget, LinearPrecision
from rewriter.reports.losses import losses
from rewriter.reports.records import Compile, Component, NearMiss, Note, Site
from rewriter.reports.summary import parts_of
from rewriter.reports.table import as_text

_COUNTED = {"before": "captured", "after": "fused", "lowered": "lowered"}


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
    hardware: str = ""  # the processor, in words
    pieces: Mapping[str, int] = field(default_factory=dict)  # the graphs of each region that has a graph break

    @property
    def counts(self) -> Counter[str]:
        return Counter(sorted(site.op for site in self.matches))

    def lost_since(self, earlier: "Report | Mapping[str, Any]") -> dict[str, tuple[int, int]]:
        """What has got worse since an earlier report or its `to_dict()`, each with its count then and now.

        An op with fewer sites goes by its name. A lost fusion or kernel, and a new fallback, go by a phrase.
        """
        then = earlier.to_dict() if isinstance(earlier, Report) else earlier
        return {loss.name: (loss.then, loss.now) for loss in losses(then, self.to_dict())}

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"version": 1, "platform": self.platform, "counts": dict(self.counts), **asdict(self)}

    def parts(self, verbose: bool = False) -> Iterator[RenderableType]:
        return parts_of(self, verbose)

    def to_text(self, verbose: bool = False) -> str:
        """What a terminal shows. `verbose` adds every site, and every kernel that declined one."""
        return as_text(self.parts(verbose))

    def __repr__(self) -> str:
        return self.to_text()


def build_report(plan: ModelPlan) -> Report:
    ran = [(part.path, graph) for part in plan.parts for run in plan.runs_of(part) for graph in run]
    backends = [graph.backend for _, graph in ran if graph.backend]
    latest = [graph for part in plan.parts for run in plan.runs_of(part)[-1:] for graph in run]

    def sites(of: Callable[[Plan], Sequence[Any]]) -> list[Site]:
        return [
            Site(
                *(s.op, module, s.place.source, s.kernel, dict(s.declined), s.approximation),
                seconds=dict(s.seconds),
                passed_over=list(s.passed_over),
            )
            for module, s in _distinct(plan, of)
        ]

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
        pieces={x.path: len(x.runs[-1]) for x in plan.parts if x.runs and x.graph_break},
        hardware=plan.hardware,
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
