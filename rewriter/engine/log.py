"""The event log. Every stage writes here, and everything that a user is shown is read from here."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from torch.fx import GraphModule

from rewriter.engine.kernel import PLAIN
from rewriter.engine.refusal import Missing, Refusal
from rewriter.errors import summary

BROKEN = "it failed"


@dataclass(frozen=True)
class Place:
    module: str  # relative to the region
    source: str  # file:line


@dataclass
class Lowered:
    """The kernel that an operator got, after those that declined it, each with its reason."""

    op: str
    place: Place
    kernel: str = ""
    approximation: str = ""
    anchor: Place | None = None  # tells sites apart across compiles, if `place` does not
    nodes: Sequence[str] = ()  # what it replaced in the normalized graph; the last one is its result
    declined: dict[str, str] = field(default_factory=dict)
    unusable: set[str] = field(default_factory=set)  # those of `declined` that are missing or broken, not unsuited

    def note_refusal(self, kernel: str, error: Exception) -> None:
        self.declined.setdefault(kernel, error.reason if isinstance(error, Refusal) else f"{BROKEN}: {summary(error)}")
        if isinstance(error, Missing) or not isinstance(error, Refusal):
            self.unusable.add(kernel)


@dataclass
class Rewritten(Lowered):
    """A rule matched. Lowering fills in the kernel."""

    rule: str = ""  # empty where the model calls the op itself


@dataclass
class Fused(Lowered):
    """One kernel runs several sites."""

    members: Sequence[Lowered] = ()
    results: Sequence[str] = ()  # those of `nodes` that it hands on


@dataclass(frozen=True)
class Refused:
    """A rule's pattern fitted, but a condition or a guard did not hold."""

    op: str
    place: Place
    reason: str
    nodes: Sequence[str] = ()


@dataclass(frozen=True)
class PassRan:
    stage: str
    name: str
    seconds: float


@dataclass(frozen=True)
class Fallback:
    """Code that runs without some or all of what `optimize` would do to it."""

    kind: str
    reason: str


@dataclass(frozen=True)
class Unchecked:
    """Why a graph's first call was not compared with the original's."""

    reason: str


Event = Unchecked | Lowered | Refused | PassRan | Fallback
_E = TypeVar("_E")


@dataclass(eq=False)
class GraphLog:
    """What happened to one captured graph. Like blocks share a graph, and so its log."""

    platform: str = ""
    backend: str = ""
    branches_on_sizes: bool = False  # other sizes may take the code another way
    has_given_up: bool = False  # the captured graph runs instead
    events: list[Event] = field(default_factory=list)
    operators: dict[str, Counter[str]] = field(default_factory=dict)  # by snapshot
    graphs: dict[str, GraphModule] | None = None  # by snapshot, if they are kept

    @property
    def changed(self) -> bool:
        return bool(self.of(Rewritten)) or any(event.kernel != PLAIN for event in self.of(Lowered))

    def of(self, kind: type[_E]) -> list[_E]:
        return [event for event in self.events if type(event) is kind]


@dataclass
class RegionLog:
    """The distinct sequences of graphs that calls of a region have run, and why it ever ran as written."""

    runs: dict[tuple[GraphLog, ...], None] = field(default_factory=dict)  # the latest comes last
    fallbacks: dict[Fallback, None] = field(default_factory=dict)
    remark: str = ""
    ran_as_written: bool = False  # on its latest call
    build: object = None  # the `forward` and the kinds of submodules that the runs are of
    caller: object = None  # what stood in the module's `forward` on the latest call

    @property
    def current(self) -> list[tuple[GraphLog, ...]]:
        """The runs that say what a call does now."""
        runs = [] if self.ran_as_written else list(self.runs)
        return runs[-1:] if runs and any(graph.has_given_up for graph in runs[-1]) else runs
