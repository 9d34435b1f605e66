"""A model's Plans as a user reads them: by site, with full module names."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, TypeVar

from rich.console import RenderableType

from rewriter.plan.calibration import Calibration
from rewriter.plan.calls import Calls
from rewriter.plan.fallback import Fallback, Kind
from rewriter.plan.graph import Collective, Compile, Group, Mixer, NearMiss, PassRun, Plan, Site
from rewriter.plan.model import ModelPlan, Part
from rewriter.plan.precision import Budget, LinearPrecision
from rewriter.reports.losses import losses
from rewriter.reports.summary import parts_of
from rewriter.reports.table import as_text

_COUNTED = {"before": "captured", "after": "fused", "lowered": "lowered"}
_LOCATED = ("op", "module", "source", "component")
_SITE = (*_LOCATED, "kernel", "declined", "approximation", "seconds", "passed_over")
_PUBLIC_FIELDS = {  # their others are the compiler's
    Site: _SITE,
    Group: _SITE,
    NearMiss: (*_LOCATED, "reason"),
    Collective: (*_LOCATED, "reason", "bytes"),
    Mixer: _LOCATED,
}
_Record = TypeVar("_Record", Site, NearMiss)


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
    fallbacks: Sequence[Fallback]  # what could not be captured or compiled
    untouched: Sequence[Fallback]  # what runs as written by design
    operators: Mapping[str, Mapping[str, int]]  # calls in the regions: "before", "after" the rules, and "lowered"
    fusions: Sequence[Site] = ()  # groups of matches that run as one kernel
    chip: str = ""
    versions: Mapping[str, str] = field(default_factory=dict)  # of torch, rewriter and the platform's packages
    assumptions: Sequence[str] = ()  # what a preview took for granted
    unchecked: Sequence[Fallback] = ()  # graphs whose first call could not be compared with the original's
    as_written: Sequence[str] = ()  # regions that were to be rewritten, and run as written now
    compiles: Sequence[Compile] = ()
    components: Sequence[Component] = ()  # of a pipeline
    precision: Sequence[LinearPrecision] = ()  # each linear that was considered for 8 bits
    budget: Sequence[Budget] = ()  # one for each model that has a `max_error`
    hardware: str = ""  # the processor, in words
    pieces: Mapping[str, int] = field(default_factory=dict)  # the graphs of each region that has a graph break
    passes: Sequence[PassRun] = ()  # in running order, each summed over the distinct graphs
    calibration: Calibration | None = None
    calls: Calls = field(default_factory=Calls)  # of the regions, so far
    ranks: int = 1
    split: Sequence[str] = ()  # the blocks whose tokens are split among them
    collectives: Sequence[Collective] = ()  # in those blocks, and then the gathers between them
    mixers: Sequence[Mixer] = ()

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
        return {"version": 1, "platform": self.platform, "counts": dict(self.counts), **as_data(self)}

    def parts(self, verbose: bool = False) -> Iterator[RenderableType]:
        return parts_of(self, verbose)

    def to_text(self, verbose: bool = False) -> str:
        """What a terminal shows. `verbose` adds every site, every kernel that declined one, and every pass."""
        return as_text(self.parts(verbose))

    def __repr__(self) -> str:
        return self.to_text()


def as_data(value: Any) -> Any:
    """Records as plain dicts, lists and strings."""
    if is_dataclass(value) and not isinstance(value, type):
        names = _PUBLIC_FIELDS.get(type(value)) or [x.name for x in fields(value)]
        return {name: as_data(getattr(value, name)) for name in names}
    if isinstance(value, Kind):
        return value.value
    if isinstance(value, Mapping):
        return {key: as_data(item) for key, item in value.items()}
    return list(map(as_data, value)) if isinstance(value, list | tuple) else value


def build_report(plan: ModelPlan) -> Report:
    parts = plan.parts
    graphs = [graph for part in parts for graph in part.graphs]
    latest = [graph for part in parts for run in part.runs[-1:] for graph in run]
    unchecked = (
        part.placed(Fallback(Kind.CHECK, why)) for part in parts for graph in part.graphs for why in graph.unchecked
    )
    splits = [(part.path, graph.split) for part in parts for run in part.runs[-1:] for graph in run if graph.split]
    return Report(
        platform=plan.platform,
        backend=next((graph.backend for graph in reversed(graphs) if graph.backend), ""),
        matches=_distinct(plan, lambda graph: graph.matches),
        near_misses=[
            *_distinct(plan, lambda graph: graph.near_misses),
            *_distinct(plan, lambda graph: graph.near_misses, lambda part: [(x,) for x in part.searched]),
        ],
        tuned=_distinct(plan, lambda graph: graph.other_sites),
        fallbacks=[part.placed(why) for part in parts for why in part.fallbacks],
        untouched=[
            *(part.placed(part.untouched) for part in parts if part.untouched),
            *(part.placed(why) for part in parts for found in part.searched for why in found.fallbacks),
        ],
        operators={name: _operators(latest, snapshot) for name, snapshot in _COUNTED.items()},
        fusions=_distinct(plan, lambda graph: graph.fusions),
        chip=plan.chip,
        pieces={part.path: len(part.runs[-1]) for part in parts if part.runs and part.graph_break},
        hardware=plan.hardware,
        versions=plan.versions,
        assumptions=plan.assumptions,
        unchecked=list(dict.fromkeys(unchecked)),
        as_written=[part.path for part in parts if part.has_fallen_back],
        compiles=[replace(x, module=part.path) for part in parts for x in part.compiles],
        precision=plan.precision,
        budget=[plan.budget] if plan.budget else [],
        passes=_passes(graphs),
        calibration=plan.calibration,
        calls=plan.calls,
        ranks=plan.ranks,
        split=[path for path, _ in splits],
        collectives=[*(x.within(path) for path, split in splits for x in split.collectives), *plan.gathers],
        mixers=[x.within(path) for path, split in splits for x in split.mixers],
    )


def _distinct(
    plan: ModelPlan,
    of: Callable[[Plan], Sequence[_Record]],
    runs: Callable[[Part], Sequence[Sequence[Plan]]] = lambda part: part.runs,
) -> list[_Record]:
    """Each site once, however many variants of its region were compiled, as the latest variant has it."""
    found: list[_Record] = []
    for part in plan.parts:
        latest = {}
        for run in runs(part):
            seen: Counter[Any] = Counter()
            for site in (site for graph in run for site in reversed(of(graph))):
                key = site.op, getattr(site, "anchor", None) or site.place
                seen[key] += 1
                latest[key, seen[key]] = site
        found += (site.within(part.path) for site in latest.values())
    return found


def _passes(graphs: Sequence[Plan]) -> list[PassRun]:
    """A pass that only some graphs ran comes after the one that it followed there."""
    order: list[tuple[str, str]] = []
    totals: dict[tuple[str, str], PassRun] = {}
    for graph in dict.fromkeys(graphs):
        position = 0
        for run in graph.passes:
            if total := totals.get(key := (run.stage, run.name)):
                added, removed = total.added + run.added, total.removed + run.removed
                totals[key] = replace(total, seconds=total.seconds + run.seconds, added=added, removed=removed)
            else:
                totals[key] = run
                order.insert(position, key)
            position = max(position, order.index(key) + 1)
    return [totals[key] for key in order]


def _operators(graphs: Sequence[Plan], snapshot: str) -> dict[str, int]:
    total: Counter[str] = Counter()
    for graph in graphs:
        total.update(graph.operators.get(snapshot, {}))
    return dict(total.most_common())
