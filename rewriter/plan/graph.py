"""The Plan of one graph. Each stage adds to it, and all that a user is shown is read from it.

A report holds copies of these records, which it places in the whole model. In a pipeline, it names their `component`.
"""

from copy import deepcopy
from dataclasses import dataclass, field, replace

from rewriter.plan.fallback import Fallback
from rewriter.plan.precision import LinearPrecision

PLAIN = "plain"  # in a kernel's place: the op's own function
NO_BACKEND = "eager"  # in a backend's place: the rewritten graph runs as it is
BROKEN = "it failed"  # begins the reason of a kernel that raised instead of declining
FIRST_CALL = "it was the first call"  # as the cause of a compile
COMPILED, FILE, CACHE, SHARED = ORIGINS = ("compiled", "file", "cache", "shared")  # of a graph, the dearest first
ALL_TO_ALL, ALL_GATHER = "all_to_all", "all_gather"
SNAPSHOTS = ("captured", "normalized", "recognized", "fused", "lowered")  # the graph as traced, and after each stage
Names = tuple[tuple[str, str], ...]  # for each node of a captured graph: its module or its label, and its source line


def dotted(*paths: str) -> str:
    """The path of a module, from its parts. An empty one is the root."""
    return ".".join(filter(None, paths))


@dataclass(frozen=True)
class Place:
    module: str  # in a Plan, a path within the region; in a report, within the model
    source: str  # file:line

    def within(self, region: str) -> "Place":
        return Place(dotted(region, self.module), self.source)


class Located:
    """A record with a `place`, whose parts read as its own."""

    place: Place

    @property
    def module(self) -> str:
        return self.place.module

    @property
    def source(self) -> str:
        return self.place.source


@dataclass(eq=False)
class Site(Located):
    """One use of an op, with the kernel that it got and the reasons of those that declined it."""

    op: str
    place: Place
    nodes: list[str] = field(default_factory=list)  # what it replaced in the normalized graph; its result comes last
    rule: str = ""  # empty where the model calls the op itself
    anchor: Place | None = None  # tells sites apart across compiles, if `place` does not
    kernel: str = ""
    approximation: str = ""  # how the kernel differs from the op, if the user asked for one that does
    declined: dict[str, str] = field(default_factory=dict)
    unusable: list[str] = field(default_factory=list)  # those of `declined` that are missing or broken, not unsuited
    passed_over: list[str] = field(default_factory=list)  # kernels and fusions that declined it for speed alone
    seconds: dict[str, float] = field(default_factory=dict)  # of each kernel that was timed, and of the plain form
    inner_kernels: list[str] = field(default_factory=list)  # other kernels that run ops inside this one
    component: str = ""

    def within(self, region: str) -> "Site":
        """A copy for the report of one of the regions that run the graph."""
        return replace(
            self,
            place=self.place.within(region),
            declined=dict(self.declined),
            passed_over=list(self.passed_over),
            seconds=dict(self.seconds),
        )


@dataclass(eq=False)
class Group(Site):
    """A fusion: one kernel runs several sites."""

    members: list[int] = field(default_factory=list)  # positions in the Plan's `matches`
    results: list[str] = field(default_factory=list)  # those of `nodes` that it hands on


@dataclass(frozen=True)
class NearMiss(Located):
    """A rule's pattern fitted, but a condition or a guard did not hold, or no one graph holds the site."""

    op: str
    place: Place
    reason: str
    nodes: list[str]
    component: str = ""
    advice: str = ""

    def within(self, region: str) -> "NearMiss":
        return replace(self, place=self.place.within(region))


@dataclass(frozen=True)
class Collective(Located):
    op: str  # ALL_TO_ALL or ALL_GATHER
    place: Place
    reason: str
    bytes: int  # that one rank sends to the others, in the latest call
    component: str = ""

    def within(self, region: str) -> "Collective":
        return replace(self, place=self.place.within(region))


@dataclass(frozen=True)
class Mixer(Located):
    """An operator that is not known to act on each token alone, and so gets whole tensors."""

    op: str
    place: Place
    component: str = ""

    def within(self, region: str) -> "Mixer":
        return replace(self, place=self.place.within(region))


@dataclass
class Split:
    """How a graph's tokens are split among ranks."""

    collectives: list[Collective]  # in running order, without the gathers of its results
    mixers: list[Mixer]
    inputs: list[int]  # the positions of those of which it needs only a shard
    results: dict[int, int]  # those of the ones that it hands on as shards, each with its axis of tokens
    constants: list[float]  # in which ranks must not differ


@dataclass(frozen=True)
class Compile:
    """One time that a region got a graph."""

    origin: str  # one of ORIGINS; SHARED if a like graph was in this process
    seconds: float  # with the trace, the first call and its check
    cause: str  # why no earlier graph fitted
    not_stored: str = ""  # why it is not in the cache
    module: str = ""
    component: str = ""


@dataclass(frozen=True)
class PassRun:
    """What one pass did to one graph; in a report, to all of them."""

    stage: str
    name: str
    seconds: float
    added: int  # nodes; one that was changed counts as added and as removed
    removed: int
    is_own: bool  # the user gave it in `passes=`
    component: str = ""


@dataclass(frozen=True)
class Line(Located):
    """One node of a graph, as the page draws it and the code export prints it."""

    name: str
    op: str  # FX's: "placeholder", "get_attr", "call_function" or "output"
    kind: str  # "input", "weight", "size", "op", "view", "call" or "output"
    label: str
    inputs: list[str]
    constants: list[str]
    type: str
    place: Place
    code: str  # a `string.Template` of its expression, in which nodes are the variables
    origin: str | None  # the normalized graph's node whose value it has
    sites: list[int]  # positions in the Plan's `matches`
    operands: list[tuple[str, str]] = field(default_factory=list)  # of an op: each node that it takes, by parameter


@dataclass(eq=False)
class Plan:
    """Like blocks share a graph, and so its Plan."""

    platform: str = ""
    backend: str = ""
    matches: list[Site] = field(default_factory=list)
    fusions: list[Group] = field(default_factory=list)
    other_sites: list[Site] = field(default_factory=list)  # no rule's, but with kernels: linears, and ops inside ops
    near_misses: list[NearMiss] = field(default_factory=list)
    precision: list[LinearPrecision] = field(default_factory=list)  # as far as the graph alone decides it
    fallbacks: list[Fallback] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # why its first call was not compared with the original's
    passes: list[PassRun] = field(default_factory=list)
    operators: dict[str, dict[str, int]] = field(default_factory=dict)  # counts, by snapshot
    listings: dict[str, list[Line]] = field(default_factory=dict)  # by snapshot, if an export asked for them
    split: Split | None = None
    has_given_up: bool = False  # the captured graph runs instead

    @property
    def sites(self) -> list[Site]:
        return [*self.matches, *self.fusions, *self.other_sites]

    @property
    def changes_anything(self) -> bool:
        has_own_edits = any(run.is_own and (run.added or run.removed) for run in self.passes)
        return bool(self.matches) or has_own_edits or any(site.kernel != PLAIN for site in self.other_sites)

    def outline(self) -> list[tuple[str, ...]]:
        """What was matched, chosen and missed, without the places."""
        sites = [(x.op, x.rule, x.kernel, x.approximation) for x in self.sites]
        return [*sites, *((x.op, x.reason) for x in self.near_misses)]

    def renamed(self, old: Names, new: Names) -> "Plan":
        """A copy for an equal graph that came of other code, such as an adapter with another name."""
        plan, modules, sources = deepcopy(self), dict[str, str](), dict[str, str]()
        for (was, was_at), (module, source) in dict.fromkeys(zip(old, new, strict=True)):
            sources[was_at], steps = source, (was.split("."), module.split("."))
            for depth in range(1, min(map(len, steps))):
                modules.setdefault(".".join(steps[0][:depth]), ".".join(steps[1][:depth]))
            modules[was] = module

        def moved(place: Place) -> Place:
            return Place(modules.get(place.module, place.module), sources.get(place.source, place.source))

        for site in plan.sites:
            site.place, site.anchor = moved(site.place), site.anchor and moved(site.anchor)
        plan.near_misses = [replace(x, place=moved(x.place)) for x in plan.near_misses]
        if split := plan.split:
            split.collectives = [replace(x, place=moved(x.place)) for x in split.collectives]
            split.mixers = [replace(x, place=moved(x.place)) for x in split.mixers]
        plan.precision = [replace(x, module=modules.get(x.module, x.module)) for x in plan.precision]
        return plan

    def withdraw(self) -> None:
        """Its sites no longer run."""
        self.matches, self.fusions, self.other_sites, self.precision = [], [], [], []
        self.split = None
        for line in (line for lines in self.listings.values() for line in lines):
            line.sites.clear()

    def give_up(self, why: Fallback) -> None:
        self.withdraw()
        self.fallbacks.append(why)
        self.has_given_up = True
