"""What stands in for a region's `forward`: decides, call by call, what runs, and keeps its history."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property, partial
from itertools import chain
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from rewriter._torch.dispatch import MODES_CAN_HIDE, count_dispatch_modes, is_being_traced, is_transforming
from rewriter._torch.dynamo import when_traced
from rewriter._torch.frames import is_forced_eager
from rewriter._torch.modules import has_global_hooks
from rewriter.frontend.backend import NEEDS_GRADIENTS, TRANSFORMED
from rewriter.frontend.call import Band, Call, current_call, sizes_of, tensors_of
from rewriter.frontend.failures import OTHER_TOOL, SETS_DATA, SLIVER, Refused, TracedAhead
from rewriter.frontend.glue import AT_A_BREAK, NOT_CAPTURED, Recording, Why, is_intercepted, unrecorded
from rewriter.frontend.progress import log
from rewriter.frontend.tracer import TracedMeanwhile
from rewriter.lossy.host import FetchingWeights
from rewriter.numerics.bisection import CompileAgain
from rewriter.numerics.dry_run import dry_run
from rewriter.options import HOST
from rewriter.parallel.turn import Turn
from rewriter.plan.fallback import Fallback, Kind
from rewriter.plan.graph import COMPILED, Plan
from rewriter.runtime.bypass import Bypass, kind_of
from rewriter.runtime.history import History
from rewriter.runtime.model_state import ModelState
from rewriter.runtime.signature import signature
from rewriter.runtime.stand_in import StandIn
from rewriter.stored.pickles import region_state, saved_as
from rewriter.timing.tuned_range import Outgrown, is_large

_MAX_TRIES = 24  # of one call. Each but the last finds a break, a culprit, stale code or a larger size.
_MAX_FAILURES = 16  # to capture a region whole; after these it is not tried again
_MAX_MATCHLESS = 4  # traces of a region that has shown no match so far
_OUTER_COMPILE = Fallback(Kind.TRACED, "torch.compile was applied on top, and compiles the original code instead")
_GLOBAL_HOOK = Fallback(
    Kind.TRACED, "a hook for all modules would run on compiled graphs too, so the original code runs"
)
_FORCED_EAGER = Fallback(Kind.TRACED, 'the stance of torch.compiler is "force_eager"')
_RESTLESS = Fallback(Kind.COMPILE, f"it still had no sound graph after {_MAX_TRIES} tries, so that call ran as written")
_plan_of, _fallbacks_of = attrgetter("plan"), attrgetter("fallbacks")
_SAVED = ("module", "wrapped", "installed", "path")
_regions: WeakValueDictionary[str, "Region"] = WeakValueDictionary()
_as_written = ContextVar("as_written", default=False)


@contextmanager
def running_as_written(is_on: bool = True) -> Iterator[None]:
    """In this thread, optimized models run their original code, and record nothing."""
    token = _as_written.set(is_on)
    try:
        yield
    finally:
        _as_written.reset(token)


def is_running_as_written() -> bool:
    return _as_written.get()


class State(Enum):
    """A block is always REWRITING. Any other region stays so once a call has shown a match."""

    UNSEEN = auto()
    MATCHLESS = auto()  # a call that may take another branch is still traced
    REWRITING = auto()


class Region(StandIn):
    def __init__(self, shared: ModelState, path: str, module: nn.Module, is_block: bool) -> None:
        super().__init__(module)
        self.shared = shared
        self.path = path
        self.is_block = is_block
        self._start()

    def _start(self) -> None:
        self.state = State.REWRITING if self.is_block else State.UNSEEN
        self.history = History()
        self.traces = 0  # but for those that stored code has served
        self.was_saved_in_pieces = False  # so a break is no news, even under `strict`
        self._bands: list[Band] = []
        self._bypass = Bypass()
        self._failures: list[Fallback] = []
        # The signature of each call with no match, and its sizes: at those, Dynamo's guards tell a change for free.
        self._unpromising: dict[Hashable, Hashable] = {}
        self.key = str(id(self))  # Dynamo would make an integer symbolic
        _regions[self.key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the shared state, which leads to the whole model. If that is copied too, its session gives it one."""
        state = {name: vars(self)[name] for name in _SAVED}
        return saved_as("region", {**state, "is_block": self.is_block, "options": self.shared.options})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: state[name] for name in _SAVED})
        self.is_block = region_state(state)["is_block"]
        if "options" in state and "shared" not in vars(self):
            self.shared = ModelState(state["options"], is_lone=True)
        self._start()

    @property
    def is_lone(self) -> bool:
        return self.shared.is_lone

    @property
    def matchless(self) -> bool:
        return self.state is State.MATCHLESS

    @cached_property
    def _may_be_hosted(self) -> bool:
        """Whether weights may be on the host, for this region's sake or for one that it has taken the place of."""
        below = self.wrapped
        while isinstance(below, StandIn) and not isinstance(below, Region):
            below = below.wrapped
        return self.shared.options.originals == HOST or (isinstance(below, Region) and below._may_be_hosted)

    def signature(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        return signature(self.module, forward, args, kwargs)

    def fall_back(self, fallback: Fallback) -> None:
        if fallback.kind == Kind.RECOMPILES and self.shared.cache.file is not None:
            fallback = replace(fallback, advice=Kind.LATE.advice)
        self.history.note_fallback(fallback)
        is_expected = fallback.kind == Kind.BREAK and self.was_saved_in_pieces
        self.shared.warn(("" if self.is_lone else self.path) or type(self.module).__name__, fallback, is_expected)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            when_traced(_note_outer_compile, self.key)
            return self.call_original(args, kwargs)
        if of_a_copy := self.of_a_copy(sys._getframe(1)):
            return of_a_copy(*args, **kwargs)
        if (bypass := self._bypass).kinds and kind_of(args, kwargs) in bypass.kinds and not count_dispatch_modes():
            self.history.ran_as_written = counts = self.state is not State.MATCHLESS
            self.shared.counters.bypassed += counts
            return self.original(*args, **kwargs)
        if bypass.is_racing:
            return self._race(args, kwargs)
        if (parallel := self.shared.parallel) and self.is_block and self.installed and not _as_written.get():
            return parallel.block(self.path, self.module, partial(self._fetching, args, kwargs), args, kwargs)
        return self._fetching(args, kwargs) if self._may_be_hosted else self._call(args, kwargs)

    def _fetching(self, args: tuple[Any, ...], kwargs: dict[str, Any], turn: Turn | None = None) -> Any:
        with FetchingWeights() if self._may_be_hosted else nullcontext():
            return self._call(args, kwargs, turn)

    def _race(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def original() -> Any:
            self.shared.counters.bypassed += 1
            return self.original(*args, **kwargs)

        ours = partial(self._call, args, kwargs)
        if count_dispatch_modes() or _as_written.get():
            return ours()
        result, loss = self._bypass.run(kind := kind_of(args, kwargs), original, ours)
        if loss:
            self._bypass.open(kind)
            self.history.ran_as_written = True
            self.fall_back(Fallback(Kind.NO_GAIN, f"a call took {loss} as written, so such small calls run as written"))
        return result

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], turn: Turn | None = None) -> Any:
        forward = self.original
        if not self.installed or _as_written.get() or is_forced_eager():
            if self.installed and not _as_written.get() and self.state is State.REWRITING:
                self.shared.counters.count_as_written(_FORCED_EAGER)
            return forward(*args, **kwargs)
        self.history.caller = vars(self.module).get("forward")
        if self.state is not State.REWRITING and self._is_not_worth_trying(forward, args, kwargs):
            return forward(*args, **kwargs)
        call, why = Call(self, forward, args, kwargs), self._obstacle(args, kwargs)
        if turn:
            call.turn, turn.faults = turn, call.context.faults
        for _ in range(_MAX_TRIES):
            if why and why.kind != Kind.BREAK:
                break
            try:
                result = self._try(call, in_pieces=why is not None)
            except Refused as refusal:
                why = refusal.why
            except (CompileAgain, Outgrown, TracedMeanwhile):
                continue
            else:
                if turn and turn.why_whole:
                    call.graphs, call.fallbacks = (), (*call.fallbacks, turn.why_whole)
                self._record(call, why)
                if len(call.graphs) == 1 and not why:
                    self._consider_bypass(call)
                return result
        else:
            why = _RESTLESS
        return self._run_as_written(call, why)

    def _consider_bypass(self, call: Call) -> None:
        options, bypass = self.shared.options, self._bypass
        if not options.is_for_real or self._may_be_hosted:
            return
        if call.graphs[0].has_given_way:
            bypass.open(kind_of(call.args, call.kwargs))
        elif self.matchless:
            if bypass.note_matchless_call(kind_of(call.args, call.kwargs)):
                self.history.remark = "calls like the latest ones are no longer searched"
        elif bypass.is_counting and self.is_block and not is_large(call.size, self._weights) and options.may_give_way:
            bypass.note_small_call(kind_of(call.args, call.kwargs))

    @cached_property
    def _weights(self) -> int:
        return sum(x.numel() for x in self.module.parameters())

    def _obstacle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Fallback | None:
        if is_transforming():
            return TRANSFORMED
        if torch.is_grad_enabled():
            tensors = (*tensors_of(args, kwargs), *self.module.parameters())
            if any(x.requires_grad for x in tensors):
                return NEEDS_GRADIENTS
        if is_being_traced() or (count_dispatch_modes() and is_intercepted()):
            return OTHER_TOOL
        if has_global_hooks():
            return _GLOBAL_HOOK
        return self._failures[-1] if len(self._failures) >= _MAX_FAILURES else None

    def _try(self, call: Call, in_pieces: bool) -> Any:
        call.in_pieces, call.graphs = in_pieces, ()
        if self._bands:
            call.band = max((band for band in self._bands if band.start <= call.size), default=Band())
        try:
            if not (count_dispatch_modes() or in_pieces):
                return call.tracer.run(call)
            with unrecorded() as call.around:
                if in_pieces:
                    return self._recorded(call, AT_A_BREAK, partial(call.tracer.run, call))
                call.recording = call.around
                return call.tracer.run(call)
        finally:
            if call.outgrown:
                self._bands.append(call.band.beyond(call.outgrown))
                call.outgrown, call.cause = 0, "the call is much larger than those that the kernels were chosen for"
            if call.traces or call.compiles:
                self._note_traces(call)

    def _recorded(self, call: Call, why: Why, run: Callable[[], Any]) -> Any:
        """Some calls that are not one graph are recorded, so that the report can tell which sites that has cost."""
        is_due = self.history.to_record or call.around
        recording = call.recording = Recording(why, call.context.searched) if is_due else None
        result = recording.run(run) if recording and MODES_CAN_HIDE else run()
        self.history.note_recording(tuple(map(_plan_of, call.graphs)), recording)
        return result

    def _note_traces(self, call: Call) -> None:
        self.traces += call.traces
        for made in call.compiles:
            self.history.note_compile(made)
            log.info("%s: %s in %.1f s%s", call.title, made.origin, made.seconds, made.cause and f"; {made.cause}")
            if made.origin == COMPILED and self.shared.cache.file is not None:
                call.late = Fallback(Kind.LATE, f"the file does not cover a call, so that was compiled: {made.cause}")
        call.traces, call.compiles = 0, ()

    def _run_as_written(self, call: Call, why: Fallback) -> Any:
        self.history.ran_as_written |= why != SLIVER  # which says nothing of what the other tiles run
        is_in_doubt = bool(call.failures) or why == SETS_DATA
        if not is_in_doubt and not self.matchless:
            self.fall_back(why)
        run, is_uncaptured, call.graphs = partial(call.forward, *call.args, **call.kwargs), why.kind == Kind.CAPTURE, ()
        with unrecorded() if self.is_block or is_uncaptured else nullcontext():  # its sites are its own
            result = self._recorded(call, NOT_CAPTURED, run) if is_uncaptured else run()
        if not self.matchless:
            self.shared.counters.count_as_written(why)
        if call.failures:  # only now is it known that the arguments were not at fault
            self._remember_failures(call)
        if is_in_doubt and not (why == SETS_DATA and self._trace_ahead(call)):
            self.fall_back(why)
        return result

    def _trace_ahead(self, done: Call) -> bool:
        """Returns whether the next call has a graph. A layer may have set `data` only once, to pack its weight."""
        if len(self._failures) >= _MAX_FAILURES:
            return False
        with suppress(Refused, TracedMeanwhile), dry_run(self.module, done.args, done.kwargs) as (args, kwargs):
            call = Call(self, done.forward, args, kwargs)
            call.is_ahead = True
            try:
                self._try(call, in_pieces=False)
            except TracedAhead:
                self._record(call, None)
                return True
        return False

    def _remember_failures(self, call: Call) -> None:
        for key, why in call.failures:
            call.tracer.failures.remember(key, why)
        self._failures.append(call.failures[0][1])

    def drop_outdated_runs(self) -> None:
        """Those from before the class was given another `forward`, or the module other parts, cannot happen again."""
        weights = {name for name, _ in self.module.named_parameters()}
        build = getattr(self.original, "__code__", None), [type(part) for part in self.module.modules()], weights
        if build != self.history.build:
            self.history.runs, self.history.latest = {}, None
        self.history.build = build

    def _is_not_worth_trying(self, forward: Any, args: Any, kwargs: Any) -> bool:
        """A call with no match does not settle it for the next, which may take another branch."""
        if not tensors_of(args, kwargs):  # it makes tables from sizes, which would compile again for each
            self.state = State.MATCHLESS
            return True
        if self.matchless and self.traces >= _MAX_MATCHLESS:
            self.history.remark = f"it showed none in {_MAX_MATCHLESS} compiles, and is no longer searched"
            return True
        if not self._unpromising or (alike := self.signature(forward, args, kwargs)) not in self._unpromising:
            return False
        return self._unpromising[alike] != sizes_of(args, kwargs)

    def _record(self, call: Call, graph_break: Fallback | None) -> None:
        history, plans = self.history, tuple(map(_plan_of, call.graphs))
        history.ran_as_written = not plans and bool(call.fallbacks)
        if plans != history.latest:
            if plans not in history.runs:
                self.drop_outdated_runs()
            history.note(plans)
        if call.around:
            call.around.regions[self.key] += 1
            history.calls_per_step = call.around.regions[self.key]
        history.recent.append(plans)
        if call.failures:
            self._remember_failures(call)
        fallbacks = [*chain.from_iterable(map(_fallbacks_of, plans)), *call.fallbacks]
        if self.state is not State.REWRITING and self._stays_matchless(call, plans, fallbacks, graph_break):
            return
        if fallbacks or not plans:
            self.shared.counters.count(plans, call.fallbacks)
        elif not call.is_ahead:
            self.shared.counters.optimized += 1
        if fallbacks or call.late or graph_break:
            for fallback in filter(None, (*fallbacks, call.late, graph_break)):
                self.fall_back(fallback)

    def _stays_matchless(
        self, call: Call, plans: tuple[Plan, ...], fallbacks: list[Fallback], graph_break: Fallback | None
    ) -> bool:
        if any(plan.changes_anything for plan in plans):
            self.state = State.REWRITING
            return False
        if fallbacks:  # it was not searched, which is worth a warning only if it may hold something
            return self.matchless and all(x.kind == Kind.RECOMPILES for x in fallbacks)
        self.state = State.MATCHLESS
        self.history.remark = graph_break.reason if graph_break else ""  # worth a line in the report, but no warning
        self.history.branches_on_sizes |= call.branches_on_sizes
        if graph_break or not self.history.branches_on_sizes:
            self._unpromising[call.signature()] = None if graph_break else sizes_of(call.args, call.kwargs)
        return True


def _note_outer_compile(key: str) -> None:
    region = _regions[key]
    if region.installed and not region.matchless and current_call.get(None) is None and not _as_written.get():
        region.history.ran_as_written = True
        region.fall_back(_OUTER_COMPILE)
