"""What the calls of one region have run so far."""

from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import dropwhile, groupby
from operator import not_

from rewriter.frontend.glue import Recording
from rewriter.plan.fallback import MOST_CAUSES, Fallback
from rewriter.plan.graph import COMPILED, Compile, Plan

_MOST_TRACES = 100  # on record, of those that needed no compile

_RECENT, _LEAST_CYCLES = 32, 3
_MOST_RECORDINGS = 16
_TRIES = 4  # calls that are recorded in the hope that a run comes again


@dataclass
class History:
    runs: dict[tuple[Plan, ...], None] = field(default_factory=dict)  # distinct sequences of graphs, the latest last
    latest: tuple[Plan, ...] | None = None  # of this process
    fallbacks: dict[Fallback, None] = field(default_factory=dict)
    compiles: list[Compile] = field(default_factory=list)
    recent: deque[tuple[Plan, ...]] = field(default_factory=lambda: deque(maxlen=_RECENT))  # the run of each call
    calls_per_step: int = 1  # a block that the model calls again may take another branch
    recordings: dict[tuple[Plan, ...], Recording] = field(default_factory=dict)  # of runs that are not one graph
    to_record: int = 1  # calls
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

    def note_fallback(self, why: Fallback) -> None:
        """One for each cause, though each call may give its own figures."""
        if why not in self.fallbacks:
            causes = [x.cause for x in list(self.fallbacks) if x.kind == why.kind]
            if why.cause not in causes and len(causes) < MOST_CAUSES:
                self.fallbacks[why] = None

    def note_compile(self, made: Compile) -> None:
        self.compiles.append(made)
        if len(traces := [i for i, x in enumerate(self.compiles) if x.origin != COMPILED]) > _MOST_TRACES:
            del self.compiles[traces[_MOST_TRACES // 2]]  # the first and the latest stay

    @property
    def current(self) -> list[tuple[Plan, ...]]:
        """The runs of the model's latest call. Earlier ones may be of another attention backend, say."""
        runs, recent = [] if self.ran_as_written else list(self.runs), list(self.recent)
        wanted = {*runs[-1:], *recent[-self.calls_per_step :], *_skipped(recent)}
        return [run for run in runs if run in wanted]

    @property
    def current_recordings(self) -> list[Recording]:
        return list(filter(None, map(self.recordings.get, [()] if self.ran_as_written else self.current)))

    def note_recording(self, run: tuple[Plan, ...], recording: Recording | None) -> None:
        """Which run a call takes is known only afterwards, so a new one has the next calls recorded."""
        if run in self.recordings:
            self.to_record = max(self.to_record - 1, 0)
        elif recording is None:
            self.to_record = _TRIES
        else:
            recording.is_complete, self.to_record = True, 0
            self.recordings = dict([*self.recordings.items(), (run, recording)][-_MOST_RECORDINGS:])


def _skipped(recent: list[tuple[Plan, ...]]) -> list[tuple[Plan, ...]]:
    """The full run, if calls keep leaving out a part of it and coming back to it, as under a step cache."""
    if len(distinct := set(recent)) < 2 or any(graph.has_given_up for graph in recent[-1]):
        return []
    ops = {run: Counter(site.op for graph in run for site in graph.matches) for run in distinct}
    is_fuller = [ops[run] > ops[recent[-1]] for run in recent]
    gaps = [len(list(calls)) for is_full, calls in groupby(dropwhile(not_, is_fuller)) if not is_full]
    if len(gaps) < _LEAST_CYCLES or gaps[-1] > max(gaps[:-1]):
        return []
    return [run for run, is_full in zip(recent, is_fuller, strict=True) if is_full][-1:]
