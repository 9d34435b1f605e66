"""Dynamo, set up for the regions of one class in one model. Like blocks share its compiled graphs."""

import inspect
import itertools
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.profiler import record_function

from rewriter.capture.backend import dynamo_backend
from rewriter.capture.call import Call, current_call
from rewriter.engine.step import unwatched
from rewriter.measure.blame import Culprit
from rewriter.options import Options
from rewriter.plan.graph import Fallback
from rewriter.platforms.registry import platforms
from rewriter.torch_internals.dispatch import has_function_mode, is_profiling
from rewriter.torch_internals.dynamo import CaptureError, capture_settings, forget_compiled, prepare_trace
from rewriter.torch_internals.limits import LOOP_NEEDS_FIXED_SIZES

_SYMBOLIC_SIZES = True  # from the first call on, so that a new size costs no compile
_serial = itertools.count()


def _enter(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], is_whole: bool) -> Any:
    prepare_trace(is_whole)
    return forward(*args, **kwargs)


class Tracer:
    def __init__(self, options: Options, faults: dict[Culprit, str]) -> None:
        self._backend = dynamo_backend(options, faults)
        self._platforms = platforms()
        self._codes: list[CodeType] = []
        self._whole = self._entry(dynamic=_SYMBOLIC_SIZES, fullgraph=True)
        self._in_pieces = self._entry(dynamic=_SYMBOLIC_SIZES)
        self.failures: dict[Hashable, Fallback] = {}  # to capture in one piece, by the `likeness` of the call
        self.exhausted = 0  # regions that have used up their compiles

    def _entry(self, **settings: Any) -> Callable[..., Any]:
        # Dynamo files what it learns under a code object, so each entry point gets one of its own.
        self._codes.append(_enter.__code__.replace(co_name=f"region_{next(_serial)}"))
        return torch.compile(FunctionType(self._codes[-1], globals()), backend=self._backend, **settings)

    def _run_whole(self, *arguments: Any) -> Any:
        try:
            return self._whole(*arguments)
        except CaptureError as error:
            if LOOP_NEEDS_FIXED_SIZES not in str(error):
                raise
        self._whole = self._entry(dynamic=False, fullgraph=True)  # an unrolled loop fixes its length anyway
        return self._whole(*arguments)

    def run(self, call: Call, *, in_pieces: bool) -> Any:
        """In one piece, a failure to capture raises before any of the region has run."""
        forward, args, kwargs = call.forward, call.args, call.kwargs
        if inspect.ismethod(forward):  # with the module as an argument, one graph serves every like block
            args, forward = (forward.__self__, *args), forward.__func__
        with unwatched() as step, ExitStack() as settings:
            call.step, call.in_pieces = None if in_pieces else step, in_pieces
            if step and in_pieces:  # the code between the pieces may write to anything
                step.forget()
            settings.callback(current_call.reset, current_call.set(call))
            settings.enter_context(capture_settings(in_pieces=in_pieces))
            for platform in self._platforms:
                settings.enter_context(platform.while_tracing())
            if is_profiling():
                settings.enter_context(record_function(f"rewriter: {call.path or type(call.module).__name__}"))
            if has_function_mode():
                settings.enter_context(_TraceableUnflatten())
            return (self._in_pieces if in_pieces else self._run_whole)(forward, args, kwargs, not in_pieces)

    def close(self) -> None:
        for code in self._codes:
            forget_compiled(code)


class _TraceableUnflatten(TorchFunctionMode):
    """Under a function mode, such as a default device, Dynamo breaks its graph at `Tensor.unflatten`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (torch.unflatten if func is torch.Tensor.unflatten else func)(*args, **(kwargs or {}))
