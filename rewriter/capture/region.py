"""What stands in for a region's `forward`: decides, call by call, what runs, and keeps its history."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from rewriter.capture.backend import NEEDS_GRADIENTS, TRANSFORMED
from rewriter.capture.call import Call, current_call, size_of
from rewriter.capture.compiler import Compiler
from rewriter.capture.history import History
from rewriter.capture.hook_chain import StandIn
from rewriter.capture.likeness import likeness
from rewriter.capture.progress import log
from rewriter.capture.tracer import AtTheLimit, Tracer, at_the_limit
from rewriter.eight_bit.host import FetchingWeights
from rewriter.engine.step import is_intercepted
from rewriter.errors import summary
from rewriter.measure.blame import Faulty, left_out
from rewriter.measure.pace import Outgrown
from rewriter.options import HOST
from rewriter.plan.graph import Fallback
from rewriter.plan.pickles import saved_as
from rewriter.store.graph import Stale
from rewriter.torch_internals import pytree
from rewriter.torch_internals.dispatch import is_transforming
from rewriter.torch_internals.dynamo import GRAPH_BREAKS, CaptureError, when_traced
from rewriter.torch_internals.frames import is_forced_eager
from rewriter.torch_internals.limits import GRAPH_TOO_LARGE, LOOP_TOO_LONG, MAX_LOOP_STEPS, MAX_NODES

_MAX_FAILURES = 16  # to capture a region whole; after these it is not tried again
_MAX_MATCHLESS = 4  # compiles of a region that has shown no match so far
_LIMITS = {
    LOOP_TOO_LONG: (
        f"a loop runs more than {MAX_LOOP_STEPS} steps, too many to trace, so the region runs as written; "
        "if the loop is gated linear attention, call rewriter.ops.gated_linear_attention instead"
    ),
    GRAPH_TOO_LARGE: f"it makes more than {MAX_NODES:,} calls, too many to rewrite, so the region runs as written",
}
_OUTER_COMPILE = Fallback("traced", "torch.compile was applied on top, and compiles the original code instead")
# Advice for breaks in libraries' code, by the function that holds them.
_REMEDIES = {
    "_maybe_modify_attn_mask_npu": (
        "diffusers' _native_npu backend reads the mask's values, which also waits for the device in every block. Call "
        'set_attention_backend("native") on the model: rewriter then makes the same vendor call, with no break'
    )
}
_SAVED = ("module", "wrapped", "installed", "path")
_regions: WeakValueDictionary[str, "Region"] = WeakValueDictionary()
_as_written = ContextVar("as_written", default=False)


@contextmanager
def running_as_written() -> Iterator[None]:
    """In this thread, optimized models run their original code, and record nothing."""
    token = _as_written.set(True)
    try:
        yield
    finally:
        _as_written.reset(token)


def is_running_as_written() -> bool:
    return _as_written.get()


class Region(StandIn):
    def __init__(self, compiler: Compiler, path: str, module: nn.Module, is_block: bool) -> None:
        super().__init__(module)
        self.compiler = compiler
        self.path = path
        self.is_block = is_block
        self._start()

    def _start(self) -> None:
        self.needs_a_match = not self.is_block  # it is compiled only once a call shows something to rewrite
        self.matchless = False  # it has been called, and still needs one
        self.history = History()
        self.compiles = 0  # its traces, whether or not they led to a new graph
        self._failures: list[Fallback] = []
        # The likeness of each call with no match, and its sizes: at those, Dynamo's guards tell a change for free.
        self._unpromising: dict[Hashable, Hashable] = {}
        self.key = str(id(self))  # Dynamo would make an integer symbolic
        _regions[self.key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the compiler, which leads to the whole model. If that is copied too, its session gives it one."""
        state = {name: vars(self)[name] for name in _SAVED}
        return saved_as("region", {**state, "is_block": self.is_block, "options": self.compiler.options})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in _SAVED})
        self.is_block = state["is_block"] if "is_block" in state else not state["is_extra"]  # as format 1 has it
        if "options" in state and "compiler" not in vars(self):
            self.compiler = Compiler(state["options"])
        self._start()

    @property
    def is_lone(self) -> bool:
        """Whether it was copied without its model."""
        return self.compiler.prepare is None

    def fall_back(self, fallback: Fallback) -> None:
        self.history.fallbacks[fallback] = None
        self.compiler.warn(("" if self.is_lone else self.path) or type(self.module).__name__, fallback)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            when_traced(_note_outer_compile, self.key)
            return self.original(*args, **kwargs)
        if not _may_be_hosted(self):
            return self._call(args, kwargs)
        with FetchingWeights():
            return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward = self.original
        if not self.installed or _as_written.get() or is_forced_eager():
            return forward(*args, **kwargs)
        compiler, history = self.compiler, self.history
        tracer, history.caller = compiler.tracer(self.module), vars(self.module).get("forward")
        if self.needs_a_match and self._is_not_worth_trying(forward, args, kwargs):
            return forward(*args, **kwargs)
        is_repeated, size = self.is_block and compiler.has_steps, size_of(args) + size_of(kwargs.values())
        state = self.needs_a_match, is_repeated, self.compiles, size, history.trace
        call = Call(self.path, self.module, forward, args, kwargs, *state, self.is_block, compiler.switchboard)
        known = self._known_failure(tracer, call)
        if obstacle := self._obstacle(args, kwargs) or (known if known and known.kind == "capture" else None):
            return self._run_as_written(call, obstacle)
        try:
            result, failure = (tracer.run(call, in_pieces=True), known) if known else self._run(tracer, call)
        except AtTheLimit as limit:
            obstacle = next((x for x in history.fallbacks if x.kind == "recompiles"), None)
            obstacle = obstacle or at_the_limit(compiler.options.max_compiles, str(limit))
        except Faulty as faulty:
            tracer.start_afresh(left_out(faulty.culprit, faulty.fault).reason)
        except Stale as stale:
            self.fall_back(Fallback("stale", f"its stored code is not used, because {stale}"))
        except Outgrown:
            pass
        else:
            if call.is_outdated:
                tracer.start_afresh("one of its pieces was at fault")
            for fallback in self._record(call, failure):
                self.fall_back(fallback)
            return result
        finally:
            if call.compiles:
                self._note_compiles(call)
        return self._run_as_written(call, obstacle) if obstacle else self._call(args, kwargs)

    def _run_as_written(self, call: Call, why: Fallback) -> Any:
        self.history.ran_as_written = True
        if not self.matchless:
            self.fall_back(why)
        return call.forward(*call.args, **call.kwargs)

    def _note_compiles(self, call: Call) -> None:
        self.compiles += call.was_traced
        for made in call.compiles:
            self.history.compiles.append(replace(made, not_stored=call.not_stored))
            log.info("%s: %s in %.1f s%s", call.title, made.origin, made.seconds, made.cause and f"; {made.cause}")

    def drop_outdated_runs(self) -> None:
        """Those from before the class was given another `forward`, or the module other parts, cannot happen again."""
        build = getattr(self.original, "__code__", None), [type(part) for part in self.module.modules()]
        if build != self.history.build:
            self.history.runs.clear()
        self.history.build = build

    def _is_not_worth_trying(self, forward: Any, args: Any, kwargs: Any) -> bool:
        """A call with no match does not settle it for the next, which may take another branch."""
        if not _tensors(args, kwargs):  # it makes tables from sizes, which would compile again for each
            self.matchless = True
            return True
        if self.matchless and self.compiles >= _MAX_MATCHLESS:
            self.history.remark = f"it showed none in {_MAX_MATCHLESS} compiles, and is no longer searched"
            return True
        if not self._unpromising or (alike := likeness(self.module, forward, args, kwargs)) not in self._unpromising:
            return False
        return self._unpromising[alike] != _sizes(args, kwargs)

    def _known_failure(self, tracer: Tracer, call: Call) -> Fallback | None:
        if len(self._failures) >= _MAX_FAILURES:
            return self._failures[-1]
        if not tracer.failures:
            return None
        alike = likeness(call.module, call.forward, call.args, call.kwargs)
        return tracer.failures.get(alike) or tracer.failures.get((alike, _extent(call)))

    def _obstacle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Fallback | None:
        if is_transforming():
            return TRANSFORMED
        if torch.is_grad_enabled():
            tensors = (*_tensors(args, kwargs), *self.module.parameters())
            if any(x.requires_grad for x in tensors):
                return NEEDS_GRADIENTS
        if torch.compiler.is_exporting() or torch.jit.is_tracing() or is_intercepted():
            return Fallback("traced", "another tool is recording the model, and gets the original code")
        return None

    def _run(self, tracer: Tracer, call: Call) -> tuple[Any, Fallback | None]:
        try:
            return tracer.run(call, in_pieces=False), None
        except GRAPH_BREAKS as error:
            failure = Fallback("graph break", f"{_describe(error)}; no rewrite spans the break{_remedy(error)}")
        except CaptureError as error:
            limits = (reason for sign, reason in _LIMITS.items() if sign in str(error))
            failure = Fallback("capture", next(limits, f"{_describe(error)}; it runs as written"))
        alike = likeness(call.module, call.forward, call.args, call.kwargs)
        key = (alike, _extent(call)) if failure.reason in _LIMITS.values() else alike  # a shorter input may be within
        # If the arguments are wrong, the second try raises the model's own error, and nothing is remembered.
        if failure.kind == "capture":
            result = call.forward(*call.args, **call.kwargs)
        else:
            result = tracer.run(call, in_pieces=True)
        tracer.failures[key] = failure
        self._failures.append(failure)
        return result, failure

    def _record(self, call: Call, failure: Fallback | None) -> list[Fallback]:
        """Returns what the user is to be warned of."""
        history, plans = self.history, tuple([graph.plan for graph in call.graphs])
        history.ran_as_written = failure is not None and (failure.kind == "capture" or not (plans or call.may_grow))
        if plans not in history.runs:
            self.drop_outdated_runs()
        history.runs.pop(plans, None)
        history.runs[plans] = None
        if not failure:
            history.trace, history.traces[call.trace] = call.trace, None
        fallbacks = [*call.fallbacks, *(fallback for plan in plans for fallback in plan.fallbacks)]
        if self.needs_a_match and not fallbacks and not self.history.ran_as_written:
            self.needs_a_match = self.matchless = not any(plan.changes_anything for plan in plans)
            if self.matchless:
                self.history.remark = failure.reason if failure else ""  # worth a line in the report, but no warning
                if failure or not any(plan.branches_on_sizes for plan in plans):
                    alike = likeness(call.module, call.forward, call.args, call.kwargs)
                    self._unpromising[alike] = None if failure else _sizes(call.args, call.kwargs)
                return []
        if call.was_traced and self.compiler.stock.is_from_a_file:
            cause = call.compiles[-1].cause
            fallbacks.append(Fallback("late", f"the file does not cover a call, so that was compiled: {cause}"))
        return [*fallbacks, failure] if failure else fallbacks


def _may_be_hosted(stand_in: Any) -> bool:
    """Whether weights may be on the host, for this region's sake or for one that it has taken the place of."""
    if isinstance(stand_in, Region) and stand_in.compiler.options.originals == HOST:
        return True
    return isinstance(stand_in, StandIn) and stand_in.wrapped is not None and _may_be_hosted(stand_in.wrapped)


def _extent(call: Call) -> Hashable:
    """All that the length of a loop is likely to follow from."""
    numbers = (x for x in pytree.tree_leaves((call.args, call.kwargs)) if isinstance(x, int))
    return _sizes(call.args, call.kwargs), tuple(numbers)


def _sizes(*values: Any) -> Hashable:
    return tuple(x.shape for x in _tensors(*values))


def _note_outer_compile(key: str) -> None:
    region = _regions[key]
    if region.installed and not region.matchless and current_call.get(None) is None and not _as_written.get():
        region.fall_back(_OUTER_COMPILE)


def _tensors(*values: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor)]


def _describe(error: Exception) -> str:
    frames = getattr(error, "real_stack", None)
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"it cannot be captured as one graph{where} ({summary(error)})"


def _remedy(error: Exception) -> str:
    frames = getattr(error, "real_stack", None)
    return f". {_REMEDIES[frames[-1].name]}" if frames and frames[-1].name in _REMEDIES else ""
