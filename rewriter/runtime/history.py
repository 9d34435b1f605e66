"""What the calls of one region have run so far."""

from dataclasses import dataclass, field

from rewriter.plan.fallback import Fallback
from rewriter.plan.graph import COMPILED, Compile, Plan

_MOST_TRACES = 100  # on record, of those that needed no compile


@dataclass
class History:
    runs: dict[tuple[Plan, ...], None] = field(default_factory=dict)  # distinct sequences of graphs, the latest last
    latest: tuple[Plan, ...] | None = None  # of this process
    fallbacks: dict[Fallback, None] = field(default_factory=dict)
    compiles: list[Compile] = field(default_factory=list)
    remark: str = ""
    ran_as_written: bool = False  # on its latest call
    branches_on_sizes: bool = False  # in some trace
    is_from_a_file: bool = False  # the runs are another process's
    build: object = None  # the `forward` and the kinds of submodules that the runs are of
    caller: object = None  # what stood in the module's `forward` on the latest call

    def note(self, run: tuple[Plan, ...]) -> None:
        if self.is_from_a_file:
            self.runs, self.fallbacks, self.is_from_a_file = {}, {}, False
        self.runs.pop(run, None)
        self.runs[run], self.latest = None, run

    def note_compile(self, made: Compile) -> None:
        self.compiles.append(made)
        if len(traces := [i for i, x in enumerate(self.compiles) if x.origin != COMPILED]) > _MOST_TRACES:
            del self.compiles[traces[_MOST_TRACES // 2]]  # the first and the latest stay

    @property
    def current(self) -> list[tuple[Plan, ...]]:
        """The runs that say what a call does now."""
        runs = [] if self.ran_as_written else list(self.runs)
        return runs[-1:] if runs and any(graph.has_given_up for graph in runs[-1]) else runs
