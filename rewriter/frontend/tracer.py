"""Calls one class of region, in one model, through torch.compile, and oversees each trace that Dynamo makes."""

import gc
import threading
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, MethodType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.profiler import record_function

from rewriter._torch import context_variables, pytree
from rewriter._torch.dispatch import has_function_mode, is_profiling, keeps_its_class
from rewriter._torch.dynamo import (
    capture_settings,
    ignore_bases,
    ignore_unread_items,
    leaving_no_weak_references,
    opaque_function_behind,
    tracing_into,
)
from rewriter._torch.frames import CompiledFunction, Frame, Trace, drop
from rewriter._torch.limits import Limit, count_steps
from rewriter._torch.thresholds import ignore_thresholds
from rewriter.errors import RewriteError, summary
from rewriter.frontend import causes, patches
from rewriter.frontend.adapters import Naming, naming_of
from rewriter.frontend.backend import OpenMoreIntegers, backend
from rewriter.frontend.call import Call, CompileContext, Tracing, at_the_limit, current_call
from rewriter.frontend.failures import OTHER_TOOL, SLIVER, Failures, Refused, as_fallback
from rewriter.frontend.progress import log
from rewriter.frontend.varying import Strengths, Varying, float_name, function_of
from rewriter.interrupts import passing_interrupts, raise_interrupt
from rewriter.numerics.liveness import DeviceLost, require_live_devices
from rewriter.parallel.hollow import with_hollow_tensors
from rewriter.parallel.lazy import gather_all
from rewriter.parallel.team import current_team
from rewriter.plan.fallback import Fallback
from rewriter.plan.graph import COMPILED, FIRST_CALL, ORIGINS, SHARED, Compile
from rewriter.platforms.registry import platforms

_LEAST_TRACES = 16  # that a region may have, however few compiles are allowed
_SPARE_NAMINGS, _MOST_NAMINGS = 16, 64  # that traces are kept for: beyond the adapters that are loaded, and in all
_MANY_NAMES = "the traces for earlier adapters were dropped"


class TracedMeanwhile(Exception):
    """Another thread has made a trace, or lazy tensors have been gathered, so one may fit now. Nothing has run."""


@dataclass
class _Attempt:
    """What one try at a trace leaves open, and what stopped it."""

    floats: bool
    integers: list[str]
    symbolic_sizes: bool = True  # from the first call on, so that a new size costs no compile
    limit: Limit | None = None


@dataclass
class _Made:
    trace: Trace
    code: CodeType
    kind: str  # of the region that it was made for


@dataclass
class _Kind:
    """What is known of like blocks."""

    compiles: int = 0
    largest: int = 0  # the elements of the largest picture that was traced, and was no sliver
    varying: Varying = field(default_factory=Varying)


@dataclass
class _Count:
    """Of one region's traces, but for those that stored code has served."""

    compiled: int = 0
    shared: Counter[Naming] = field(default_factory=Counter)  # so that no number of adapters reaches the limit


class Tracer:
    def __init__(self, context: CompileContext) -> None:
        self.context, self.failures = context, Failures()
        self._functions: dict[Hashable, CompiledFunction] = {}
        self._made: list[_Made] = []
        self._kinds: defaultdict[str, _Kind] = defaultdict(_Kind)
        self._counts: defaultdict[str, _Count] = defaultdict(_Count)  # by path
        self._strengths = Strengths()
        self._variables: context_variables.ContextVariables = {}
        self._traced_into: set[int] = set()
        self._never_open: set[str] = set()
        self._lock, self._turns = threading.RLock(), 0
        self._dropped = FIRST_CALL  # why there are no traces

    def run(self, call: Call) -> Any:
        """Unless the call is `in_pieces`, a failure to capture raises Refused before any of the region has run."""
        if not (function := self._functions.get(key := (call.in_pieces, call.band))):
            function = self._functions.setdefault(key, CompiledFunction(backend, _on_miss, not call.in_pieces))
        forward, args = call.forward, call.args
        if type(forward) is MethodType:  # with the module among the arguments, one trace serves every like block
            args, forward = (forward.__self__, *args), forward.__func__
        if (team := current_team.get()) and call.in_pieces:
            gather_all((call.args, call.kwargs), call.source())
            team.gather_all()
        token = current_call.set(call)
        try:
            if team or is_profiling() or has_function_mode():
                with _observers(call):
                    return with_hollow_tensors(partial(function.run, forward), args, call.kwargs)
            return function.run(forward, args, call.kwargs)
        finally:
            current_call.reset(token)
            if call.tracing or call.to_store or call.outdated:
                with call.tracing.held if call.tracing else nullcontext():
                    self._turns += call.tracing is not None
                    self._end(call)

    def traces(self, call: Call) -> int:
        """How many count against the limit."""
        count = self._counts[call.path]
        return count.compiled + count.shared[naming_of(call.module)]

    def may_trace(self, call: Call) -> bool:
        return self.traces(call) < max(self.context.options.max_compiles, _LEAST_TRACES)

    def on_miss(self, call: Call, frame: Frame) -> Trace | None:
        """None lets the frame run as written."""
        if any(isinstance(x, torch.fx.Proxy) for x in pytree.tree_leaves((call.args, call.kwargs))):
            return self._refuse(call, OTHER_TOOL)
        if 1 in call.plane and 4 * call.args[0].numel() <= self._kinds[call.kind].largest:
            return self._refuse(call, SLIVER)
        if known := self.failures.known(call, frame):
            return self._refuse(call, known)
        if not frame.has_traces and any(x.code is frame.code for x in self._made):  # as after `torch.compiler.reset`
            self._made, call.region.traces = [x for x in self._made if x.code is not frame.code], 0
            self._counts.pop(call.path, None)
        if not self.may_trace(call):
            return self._refuse(call, self._at_the_limit(call, frame))
        were_lazy = gather_all((call.args, call.kwargs), None if call.is_block else call.source())
        were_lazy |= bool((team := current_team.get()) and team.gather_all())
        if were_lazy and not call.in_pieces:  # a trace needs whole tensors, and with those an earlier one may fit
            raise TracedMeanwhile
        tracing = call.tracing or self._begin(call, frame)
        with self._lock, ExitStack() as tracing.until_a_compile:
            if gc.isenabled():  # a trace makes many objects and no garbage to speak of, and would be a sixth slower
                tracing.until_a_compile.callback(gc.enable)
                gc.disable()
            with passing_interrupts(), leaving_no_weak_references(_weights(call.module)):
                return self._trace_frame(call, tracing, frame)

    def _at_the_limit(self, call: Call, frame: Frame) -> Fallback:
        limit, cause = self.context.options.max_compiles, self._cause(call, frame)
        is_of_compiles = 0 < limit <= self._kinds[call.kind].compiles
        return at_the_limit(limit, cause) if is_of_compiles else at_the_limit(self.traces(call), cause, "traces")

    def _trace_frame(self, call: Call, tracing: Tracing, frame: Frame) -> Trace | None:
        tracing.cause = tracing.cause or self._cause(call, frame)
        varying, tracing.function = self._kinds[call.kind].varying, function_of(frame)
        floats, integers = ([x for x in varying.changed(frame, of) if x not in self._never_open] for of in (float, int))
        floats += [x for x in self._strengths.changed(frame) if x not in self._never_open]
        attempt = _Attempt(self._choose_floats(call, tracing, floats), integers)
        try:
            if trace := self._trace(call, frame, attempt):
                self._finish(call, frame, trace)
            return trace
        except DeviceLost:
            raise
        except Exception as error:
            raise_interrupt(error)
            failure = as_fallback(error, attempt.limit, call.in_pieces)
        call.failures += ((self.failures.key(call, frame, attempt.limit), failure),)
        return self._refuse(call, failure)

    def _refuse(self, call: Call, why: Fallback) -> Trace | None:
        if not call.in_pieces:
            raise Refused(why)
        call.fallbacks += (why,)
        return None

    def _begin(self, call: Call, frame: Frame) -> Tracing:
        """Threads that come meanwhile wait until the call has ended, and then find what it has made.

        In pieces they wait only for each trace, since the model's own code between those may wait for them.
        """
        turns, has_waited, call.has_waited = self._turns, call.has_waited, True
        with ExitStack() as held:
            if not call.in_pieces:
                held.enter_context(self._lock)
            if self._turns != turns and not call.in_pieces and not has_waited:
                raise TracedMeanwhile
            if not call.in_pieces:  # between pieces, the model's own code may catch what a handler raises
                held.enter_context(passing_interrupts())
            held.callback(_collect_weak_references, call.module, _weak_references(call.module))
            for platform in platforms():
                held.enter_context(platform.while_tracing())
            may_compile = self._kinds[call.kind].compiles < self.context.options.max_compiles
            naming = naming_of(call.module)
            call.tracing = Tracing(held.pop_all(), may_compile, time.perf_counter(), call.cause, naming)
        return call.tracing

    def _choose_floats(self, call: Call, tracing: Tracing, changed: list[str]) -> bool:
        """Returns whether Dynamo is to leave the floats open. The backend then fixes all but the chosen ones."""
        cache, name = self.context.cache, type(call.module).__name__
        known = cache.open_floats[name]
        names = frozenset(float_name(tracing.function, source) for source in changed).union(*known)
        cache.note_open_floats(name, names)
        tracing.open_floats, tracing.earlier_floats = names, [*cache.stored_open_floats(name), *known]
        return any(name.startswith(f"{tracing.function}:") for some in tracing.earlier_floats for name in some)

    def _trace(self, call: Call, frame: Frame, attempt: _Attempt) -> Trace | None:
        """Each try that fails changes something for the next, and none changes back, so there are only a few."""
        assert call.tracing
        opened = self.context.cache.open_integers[type(call.module).__name__, call.tracing.function]
        changed, call.tracing.more_integers = set(attempt.integers), opened - set(attempt.integers)
        while True:
            try:
                settings = capture_settings(frame.code, attempt.symbolic_sizes, attempt.floats, attempt.integers)
                with settings, tracing_into(self._traced_into):
                    trace = frame.trace(None if call.in_pieces else partial(self._prepare, attempt))
            except Exception as error:
                raise_interrupt(error)
                require_live_devices((call.args, call.kwargs), getattr(error, "inner_exception", error))
                if not self._relax(call, attempt, error):
                    raise
            else:
                self._never_open.update(changed - set(attempt.integers))
                opened.update(attempt.integers)
                return trace

    def _prepare(self, attempt: _Attempt, record: Any) -> None:
        count_steps(record, partial(setattr, attempt, "limit"))
        ignore_bases(record.fake_mode)
        ignore_unread_items(record)
        ignore_thresholds(record.fake_mode)
        for source, variable in self._variables.items():
            context_variables.make_readable(record, source, variable)

    def _relax(self, call: Call, attempt: _Attempt, error: Exception) -> bool:
        """Returns whether another try may fare better."""
        assert call.tracing
        if isinstance(getattr(error, "inner_exception", None), OpenMoreIntegers):
            attempt.integers, call.tracing.more_integers = [*attempt.integers, *call.tracing.more_integers], set()
        elif attempt.limit is Limit.SYMBOLIC_STEPS:  # an unrolled loop fixes its length anyway
            attempt.symbolic_sizes, attempt.limit = False, None
        elif attempt.limit:
            return False
        elif not call.in_pieces and (met := context_variables.behind(error)).keys() - self._variables.keys():
            self._variables |= met
        elif (function := opaque_function_behind(error)) and function not in self._traced_into:
            self._traced_into.add(function)  # where it needs real values, the graph then breaks
        elif attempt.floats or attempt.integers:
            log.info("%s: numbers that change cannot be left open: %s", call.title, summary(error))
            attempt.floats, attempt.integers = attempt.floats and bool(attempt.integers), []
        else:
            return False
        return True

    def _finish(self, call: Call, frame: Frame, trace: Trace) -> None:
        assert call.tracing
        guarded = {}
        for source in trace.sources():
            with suppress(Exception):
                guarded[source] = frame.value_at(source)
        classes = patches.classes_of(guarded.values())
        for kind in filter(keeps_its_class, classes):
            raise RewriteError(f"results on a {kind.__name__} keep its class, which they would lose in a graph")
        trace.add_guard(patches.unpatched(classes, call.tracing.captured), patches.CAUSE)
        call.tracing.captured.clear()
        call.tracing.has_traced = True
        alike = self._kinds[call.kind]
        alike.largest = max(alike.largest, call.args[0].numel() if call.plane and 1 not in call.plane else 0)
        alike.varying.note(frame, guarded)
        self._strengths.note(frame, guarded)
        self._made.append(_Made(trace, frame.code, call.kind))

    def _cause(self, call: Call, frame: Frame) -> str:
        """The latest trace for a like block is the likeliest to be nearly right."""
        earlier = [x for x in self._made if x.code is frame.code]
        if not (
            nearest := [x for x in earlier if x.kind == call.kind] or (earlier if call.region.history.runs else [])
        ):
            return "" if call.in_pieces and self._dropped == FIRST_CALL else self._dropped
        return causes.of_guard(nearest[-1].trace.failed_guard(frame), call.parameters())

    def _end(self, call: Call) -> None:
        not_stored = [self.context.cache.put(x) for x in dict.fromkeys(call.to_store) if x.has_passed]
        if (tracing := call.tracing) and tracing.has_traced:
            origin = min(tracing.origins, key=ORIGINS.index, default=SHARED)
            self._kinds[call.kind].compiles += origin == COMPILED
            call.traces += origin in (COMPILED, SHARED)
            self._count(call, tracing.naming, origin)
            call.branches_on_sizes |= tracing.branches_on_sizes
            if tracing.origins or not tracing.was_refused:
                seconds, cause = time.perf_counter() - tracing.start, tracing.cause or FIRST_CALL
                call.compiles += (Compile(origin, seconds, cause, next(filter(None, not_stored), "")),)
        if call.outdated:
            self.start_afresh(call.outdated)
        call.tracing, call.to_store, call.outdated = None, (), ""

    def _count(self, call: Call, naming: Naming, origin: str) -> None:
        """Most traces under other names will never fit again, so from time to time all are dropped."""
        count = self._counts[call.path]
        count.compiled += origin == COMPILED
        count.shared[naming] += origin == SHARED
        if len(count.shared) > min(naming.adapters + _SPARE_NAMINGS, _MOST_NAMINGS):
            call.outdated = call.outdated or _MANY_NAMES
            for each in self._counts.values():
                each.shared.clear()
            for kind in self._kinds.values():
                kind.varying.forget_constants()

    def start_afresh(self, why: str) -> None:
        """Its next call traces."""
        drop([made.trace for made in self._made])
        functions, self._functions, self._made, self._dropped = self._functions, {}, [], why
        for function in functions.values():
            function.close()


def _weights(module: torch.nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def _weak_references(module: torch.nn.Module) -> int:
    return sum(map(weakref.getweakrefcount, _weights(module)))


def _collect_weak_references(module: torch.nn.Module, before: int) -> None:
    """`swap_tensors` refuses a weight that has one, and a failed trace leaves them behind in cycles."""
    if _weak_references(module) > before:
        gc.collect()


def _on_miss(frame: Frame) -> Trace | None:
    call = current_call.get()
    return call.tracer.on_miss(call, frame)


@contextmanager
def _observers(call: Call) -> Iterator[None]:
    with ExitStack() as stack:
        if is_profiling():
            stack.enter_context(record_function(f"rewriter: {call.title}"))
        if has_function_mode():
            stack.enter_context(_TraceableUnflatten())
        yield


class _TraceableUnflatten(TorchFunctionMode):
    """Under a function mode, such as a default device, Dynamo breaks its graph at `Tensor.unflatten`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (torch.unflatten if func is torch.Tensor.unflatten else func)(*args, **(kwargs or {}))
