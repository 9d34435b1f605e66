"""What stands in for a region's `forward`: decides, call by call, what runs, and logs it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from rewriter.capture.compiler import NEEDS_GRADIENTS, KernelFailed
from rewriter.capture.hook_chain import StandIn
from rewriter.capture.tracer import Call, Tracer, is_tracing
from rewriter.engine.log import Fallback, RegionLog
from rewriter.engine.step import is_intercepted
from rewriter.errors import summary
from rewriter.torch_internals import (
    GRAPH_BREAKS,
    LOOP_TOO_LONG,
    MAX_LOOP_STEPS,
    CaptureError,
    pytree,
    when_traced,
)

if TYPE_CHECKING:
    from rewriter.capture.session import Session

MAX_COMPILES = 16
_RECOMPILES = Fallback(
    "recompiles",
    f"it was compiled {MAX_COMPILES} times, probably for a Python value that changes on each call, "
    "and now runs as written",
)
_LONG_LOOP = (
    f"a loop runs more than {MAX_LOOP_STEPS} steps, too many to trace, so the region runs as written; "
    "if the loop is gated linear attention, call rewriter.ops.gated_linear_attention instead"
)
_OUTER_COMPILE = Fallback("traced", "torch.compile was applied on top, and compiles the original code instead")
# Advice for breaks in libraries' code, by the function that holds them.
_REMEDIES = {
    "_maybe_modify_attn_mask_npu": (
        "diffusers' _native_npu backend reads the mask's values, which also waits for the device in every block. Call "
        'set_attention_backend("native") on the model: rewriter then makes the same vendor call, with no break'
    )
}
_regions: WeakValueDictionary[str, "Region"] = WeakValueDictionary()
_as_written = ContextVar("as_written", default=False)


@contextmanager
def running_as_written() -> Iterator[None]:
    """In this thread, optimized models run their original code, and log nothing."""
    token = _as_written.set(True)
    try:
        yield
    finally:
        _as_written.reset(token)


class Region(StandIn):
    def __init__(self, session: "Session", path: str, module: nn.Module, is_extra: bool) -> None:
        super().__init__(module)
        self.session = session
        self.path = path
        self.is_extra = is_extra
        self.on_trial = is_extra  # compiled only if its first call shows something to rewrite
        self.matchless = False
        self.log = RegionLog()
        self.compiles = 0
        self._register()

    def _register(self) -> None:
        self.key = str(id(self))  # Dynamo would make an integer symbolic
        _regions[self.key] = self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "log": RegionLog(), "compiles": 0}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            when_traced(_note_outer_compile, self.key)
            return self.original(*args, **kwargs)
        if self.matchless or not self.installed or _as_written.get():
            return self.original(*args, **kwargs)
        tracer = self.session.tracer(self)
        if obstacle := tracer.stopped or self._obstacle(args, kwargs):
            self.session.fall_back(self, obstacle)
            return self.original(*args, **kwargs)
        if self.on_trial and not _tensors(args, kwargs):  # it makes tables from sizes, which would recompile
            self.matchless = True
            return self.original(*args, **kwargs)
        is_repeated = not self.is_extra and bool(self.session.glue)
        call = Call(self.path, self.module, self.original, args, kwargs, self.on_trial, is_repeated)
        try:
            result, failure = self._run(tracer, call)
        except KernelFailed:
            self.session.start_afresh(self)
            return self(*args, **kwargs)
        if call.is_outdated:
            self.session.start_afresh(self)
        self._record(tracer, call, failure)
        return result

    def _obstacle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Fallback | None:
        if torch.is_grad_enabled():
            tensors = (*_tensors(args, kwargs), *self.module.parameters())
            if any(x.requires_grad for x in tensors):
                return NEEDS_GRADIENTS
        if torch.compiler.is_exporting() or torch.jit.is_tracing() or is_intercepted():
            return Fallback("traced", "another tool is recording the model, and gets the original code")
        return None

    def _run(self, tracer: Tracer, call: Call) -> tuple[Any, Fallback | None]:
        if tracer.graph_break:
            return tracer.run(call, in_pieces=True), tracer.graph_break
        try:
            return tracer.run(call, in_pieces=False), None
        except GRAPH_BREAKS as error:
            failure = Fallback("graph break", f"{_describe(error)}; no rewrite spans the break{_remedy(error)}")
        except CaptureError as error:
            reason = _LONG_LOOP if LOOP_TOO_LONG in str(error) else f"{_describe(error)}; it runs as written"
            failure = Fallback("capture", reason)
        # If the arguments are wrong, the second try raises the model's own error, and nothing is remembered.
        if failure.kind == "capture":
            result = call.forward(*call.args, **call.kwargs)
            tracer.stopped = failure
        else:
            result = tracer.run(call, in_pieces=True)
            tracer.graph_break = failure
        return result, failure

    def _record(self, tracer: Tracer, call: Call, failure: Fallback | None) -> None:
        self.log.runs[tuple(call.graphs)] = None
        self.compiles += call.compiled
        if self.compiles >= MAX_COMPILES:
            tracer.stopped = _RECOMPILES
        fallbacks = [fallback for graph in call.graphs for fallback in graph.of(Fallback)]
        if self.on_trial and not fallbacks and not tracer.stopped:
            self.on_trial = False
            self.matchless = not any(graph.changed for graph in call.graphs)
        if failure and self.matchless:
            self.log.remark = failure.reason  # worth a line in the report, but no warning
        elif failure:
            fallbacks.append(failure)
        for fallback in fallbacks:
            self.session.fall_back(self, fallback)


def _note_outer_compile(key: str) -> None:
    region = _regions[key]
    if region.installed and not region.matchless and not is_tracing():
        region.session.fall_back(region, _OUTER_COMPILE)


def _tensors(*values: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor)]


def _describe(error: Exception) -> str:
    frames = getattr(error, "real_stack", None)
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"it cannot be captured as one graph{where} ({summary(error)})"


def _remedy(error: Exception) -> str:
    frames = getattr(error, "real_stack", None)
    return f". {_REMEDIES[frames[-1].name]}" if frames and frames[-1].name in _REMEDIES else ""
