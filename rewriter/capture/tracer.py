"""The traces of one class of region in one model. It picks the one that fits a call, or restores or makes one."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from uuid import uuid4

import torch
from torch.overrides import TorchFunctionMode
from torch.profiler import record_function

from rewriter.capture import causes
from rewriter.capture.backend import Workshop, dynamo_backend
from rewriter.capture.call import Call, current_call
from rewriter.capture.pieces import Pieces
from rewriter.capture.progress import log
from rewriter.capture.stock import Entry, Stock
from rewriter.capture.varying import Open, Varying
from rewriter.engine.step import unwatched
from rewriter.errors import RewriteError, summary
from rewriter.plan.graph import FIRST_CALL, Compile, Fallback
from rewriter.platforms.registry import platforms
from rewriter.store.fingerprint import Unstorable
from rewriter.store.graph import Stale
from rewriter.store.trace import Conditions
from rewriter.torch_internals.dispatch import has_function_mode, is_profiling
from rewriter.torch_internals.dynamo import CaptureError, capture_settings, end_trace, watching_the_trace
from rewriter.torch_internals.frames import Scope, TracedFrame, scope_of
from rewriter.torch_internals.limits import GRAPH_TOO_LARGE, LOOP_NEEDS_FIXED_SIZES, LOOP_TOO_LONG

_SYMBOLIC_SIZES = True  # from the first call on, so that a new size costs no compile


class AtTheLimit(Exception):
    """No trace fits the call, and no more may be made. It holds the cause. Nothing has run."""


class Tracer:
    def __init__(self, workshop: Workshop, stock: Stock) -> None:
        self.entries: list[Entry] = []
        self.failures: dict[Hashable, Fallback] = {}  # to capture in one piece, by the `likeness` of the call
        self._workshop, self._stock = workshop, stock
        self._has_symbolic_sizes = _SYMBOLIC_SIZES
        self._pieces = Pieces(_SYMBOLIC_SIZES)
        self._lock = threading.RLock()
        self._dropped = ""  # why there are no entries any more
        # For like blocks, by their weights:
        self._built: Counter[Hashable] = Counter()
        self._varying: defaultdict[Hashable, Varying] = defaultdict(Varying)

    def run(self, call: Call, *, in_pieces: bool) -> Any:
        """In one piece, a failure to capture raises before any of the region has run."""
        if is_profiling() or has_function_mode():
            with _observers(call):
                return self._run(call, in_pieces)
        return self._run(call, in_pieces)

    def _run(self, call: Call, in_pieces: bool) -> Any:
        scope = scope_of(call.forward, call.args, call.kwargs)
        call.workshop, call.in_pieces, token = self._workshop, in_pieces, current_call.set(call)
        try:
            with unwatched() as step:
                if in_pieces:
                    if step:  # the code between the pieces may write to anything
                        step.forget()
                    return self._run_in_pieces(call, scope)
                call.step = step
                entry = self._fitting(call, scope)
                return self._run_entry(entry, call, scope) if entry else self._run_anew(call, scope)
        finally:
            current_call.reset(token)

    def _fitting(self, call: Call, scope: Scope) -> Entry | None:
        for entry in self.entries:
            if entry.frame.accepts(scope) and (not call.may_grow or not entry.graph or entry.graph.suits(call.size)):
                return entry
        return None

    def _run_entry(self, entry: Entry, call: Call, scope: Scope) -> Any:
        call.trace = entry.name
        try:
            result = entry.frame.run(**scope)
        except Stale:
            self._stock.discard(call, entry)
            self.entries = [x for x in self.entries if x.name != entry.name]
            raise
        if call.has_grown:
            self._stock.keep(call, entry)
        return result

    def _run_anew(self, call: Call, scope: Scope) -> Any:
        """Threads that come meanwhile wait, and then find what the first one has made."""
        with self._lock:
            reasons: list[str] = []
            if entry := self._fitting(call, scope) or self._restored(call, scope, reasons):
                return self._run_entry(entry, call, scope)
            if self._may_compile(call):
                return self._trace(call, scope, self._cause(call, scope, reasons))
            call.may_grow = False
            if entry := self._fitting(call, scope):
                return self._run_entry(entry, call, scope)
            raise AtTheLimit(self._cause(call, scope, reasons))

    def _may_compile(self, call: Call) -> bool:
        return max(self._built[call.weights], call.traces) < self._workshop.options.max_compiles

    def _restored(self, call: Call, scope: Scope, reasons: list[str]) -> Entry | None:
        start = time.perf_counter()
        in_use = {x.name for x in self.entries if x.trainable == call.trainable}
        for entry in self._stock.restore(call, scope, in_use, reasons):
            self._varying[call.weights].note(entry.record, scope, entry.frame.namespace)
            self.entries = [*self.entries, entry]
            if entry is self._fitting(call, scope):
                call.compiles.append(Compile(entry.origin, time.perf_counter() - start, ""))
                return entry
        return None

    def _cause(self, call: Call, scope: Scope, reasons: list[str]) -> str:
        """The trace that the region ran last is the likeliest to be nearly right."""
        if any(entry.frame.accepts(scope) for entry in self.entries):
            return "the call is much larger than those that the kernels were chosen for"
        alike = [x for x in self.entries if x.weights == call.weights]
        if nearest := [x for x in self.entries if x.name == call.trace] or alike[-1:]:
            return causes.of_guard(nearest[0].frame.failed_guard(scope), call.parameters())
        return reasons[-1] if reasons else self._dropped or FIRST_CALL

    def _trace(self, call: Call, scope: Scope, cause: str) -> Any:
        varying = self._varying[call.weights]
        while True:
            left_open = varying.in_call(scope)
            try:
                return self._trace_once(call, scope, cause, left_open)
            except CaptureError as error:
                if LOOP_NEEDS_FIXED_SIZES in str(error) and self._has_symbolic_sizes:
                    self._has_symbolic_sizes = False  # an unrolled loop fixes its length anyway
                elif left_open and LOOP_TOO_LONG not in str(error) and GRAPH_TOO_LARGE not in str(error):
                    log.info("%s: values that change cannot be left open: %s", call.title, summary(error))
                    varying.refuse(left_open)
                else:
                    raise

    def _trace_once(self, call: Call, scope: Scope, cause: str, left_open: Open) -> Any:
        varying = self._varying[call.weights]
        frame = TracedFrame(varying.imports)
        entry = Entry(frame, uuid4().hex[:20], call.weights, call.trainable)

        def at_the_end(trace: Any) -> None:
            frame.condition = left_open.apart(trace, scope, frame.namespace)
            if not frame.meets_its_condition(scope):
                frame.close()
                raise RewriteError("a container that was left open is also read under another name")
            varying.note(trace, scope, frame.namespace)
            entry.conditions = self._conditions(trace, call, scope, frame)

        settings = {"nopython": True, "dynamic": self._has_symbolic_sizes, "guard_export_fn": end_trace}
        with self._recording(call, cause), capture_settings(in_pieces=False, floats_may_vary=left_open.has_floats):
            try:
                with watching_the_trace(partial(left_open.tell, scope), at_the_end):
                    result = frame.compiled(dynamo_backend(), **settings)(**scope)
            finally:
                if frame.settle():
                    entry.graph, call.trace, call.was_traced = call.made, entry.name, True
                    self.entries = [*self.entries, entry]
        self._stock.keep(call, entry)
        return result

    def _conditions(self, trace: Any, call: Call, scope: Scope, frame: TracedFrame) -> Conditions | str:
        try:
            return self._stock.why_not_storable or Conditions.of(trace, call.module, scope, frame.namespace)
        except Exception as error:
            return str(error) if isinstance(error, Unstorable) else f"its guards cannot be stored: {summary(error)}"

    def _run_in_pieces(self, call: Call, scope: Scope) -> Any:
        call.may_grow = may_compile = self._may_compile(call)
        if not may_compile:
            call.fallbacks.append(at_the_limit(self._workshop.options.max_compiles, "its graph breaks"))
        with ExitStack() as held:
            if not self._pieces.has_run:
                held.enter_context(self._lock)
            with self._recording(call, ""):
                return self._pieces.run(call, scope, may_compile)

    @contextmanager
    def _recording(self, call: Call, cause: str) -> Iterator[None]:
        """Around whatever may trace."""
        start = time.perf_counter()
        try:
            with ExitStack() as tracing:
                for platform in platforms():
                    tracing.enter_context(platform.while_tracing())
                yield
        finally:
            if call.was_traced:
                self._built[call.weights] += call.was_built
                origin = "compiled" if call.was_built else "shared"
                call.compiles.append(Compile(origin, time.perf_counter() - start, cause or call.cause or FIRST_CALL))

    def start_afresh(self, why: str) -> None:
        """Its next call compiles."""
        entries, pieces = self.entries, self._pieces
        self.entries, self._pieces, self._dropped = [], Pieces(self._has_symbolic_sizes), why
        self._workshop.shared.clear()
        pieces.close()
        for entry in entries:
            entry.frame.close()


def at_the_limit(limit: int, cause: str) -> Fallback:
    why = f"it has had its {limit} compiles" if limit else "compiling is forbidden"
    return Fallback("recompiles", f"{why} (`max_compiles`), so a call that no graph fits runs as written: {cause}")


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
