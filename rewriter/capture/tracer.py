"""Dynamo, set up for the regions of one class in one model. Like blocks share its compiled graphs."""

import inspect
import itertools
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from rewriter.capture.blame import Faulty
from rewriter.capture.compiled import Compiled
from rewriter.capture.compiler import Origin, compile_graph
from rewriter.engine.log import Fallback, GraphLog
from rewriter.engine.step import Step, unwatched
from rewriter.errors import RewriteError
from rewriter.options import Culprit, Options
from rewriter.platforms.registry import platforms
from rewriter.torch_internals import (
    LOOP_NEEDS_FIXED_SIZES,
    CaptureError,
    capture_settings,
    drop_guards_on_bases,
    fake_mode,
    forget_compiled,
    guard_callable_objects_by_class,
    has_branched_on_sizes,
    has_function_mode,
    has_function_override,
    ignore_bases,
    prepare_trace,
    sets_data,
    stop_counting,
    without_function_overrides,
)


@dataclass
class Call:
    """One call of a region."""

    path: str
    module: nn.Module
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    on_trial: bool
    is_repeated: bool  # other blocks are likely to get some of the same arguments
    step: Step | None = None
    in_pieces: bool = False
    is_outdated: bool = False  # one of its pieces has to be compiled again
    graphs: list[GraphLog] = field(default_factory=list)  # those that ran, in order
    compiled: bool = False

    def names(self) -> dict[int, str]:
        """What the model's author calls each submodule, weight and argument, by `id`."""
        module = self.module
        named = [*module.named_modules(), *module.named_parameters(), *module.named_buffers()]
        code = getattr(self.forward, "__code__", None)
        positional = zip(code.co_varnames[1 : code.co_argcount] if code else (), self.args, strict=False)
        for name, argument in (*positional, *self.kwargs.items()):
            items = enumerate(argument) if isinstance(argument, tuple | list) else ()
            named += [(name, argument), *((f"{name}.{index}", item) for index, item in items)]
        return {id(thing): name for name, thing in reversed(named)}


_current: ContextVar[Call] = ContextVar("current_call")
_serial = itertools.count()


def _enter(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], is_whole: bool) -> Any:
    prepare_trace(is_whole)
    return forward(*args, **kwargs)


def is_tracing() -> bool:
    return _current.get(None) is not None


def forward_source(module: nn.Module) -> str:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", _enter.__code__)
    return f"{code.co_filename}:{code.co_firstlineno}"


class Tracer:
    def __init__(self, options: Options, faults: dict[Culprit, str]) -> None:
        self._backend = _backend(options, faults)
        self._platforms = platforms()
        self._codes: list[CodeType] = []
        self._whole = self._entry(dynamic=True, fullgraph=True)
        self._in_pieces = self._entry(dynamic=True)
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
            settings.callback(_current.reset, _current.set(call))
            settings.enter_context(capture_settings(in_pieces=in_pieces))
            for platform in self._platforms:
                settings.enter_context(platform.while_tracing())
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


def _backend(options: Options, faults: dict[Culprit, str]) -> Callable[..., Any]:
    # Dynamo keeps backends for the life of the process, so this one must not hold the model.
    def rewriter(captured: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        call = _current.get()
        call.compiled, mode = True, fake_mode([])
        depends_on_sizes = has_branched_on_sizes(mode)
        stop_counting(captured)
        if any(sets_data(node.target) for node in captured.graph.nodes):
            raise RewriteError("it assigns to a tensor's `data`, which a graph cannot do for every tensor")
        guard_callable_objects_by_class()
        if not call.in_pieces:
            ignore_bases(mode)
            drop_guards_on_bases(mode)
        is_repeated = call.is_repeated and not call.in_pieces
        origin = Origin(call.names(), forward_source(call.module), call.on_trial, is_repeated)
        graph = compile_graph(captured, example_inputs, options, origin, faults)

        graph.log.branches_on_sizes = depends_on_sizes
        run = partial(_run_graph, graph, options, faults)
        if any(map(has_function_override, example_inputs)):
            run = partial(_without_overrides, run)
        return lambda *inputs: run(*inputs)

    return rewriter


def _without_overrides(run: Callable[..., Any], *inputs: Any) -> Any:
    with without_function_overrides():
        return run(*inputs)


def _run_graph(graph: Compiled, options: Options, faults: dict[Culprit, str], *inputs: Any) -> Any:
    call = _current.get()
    call.graphs.append(graph.log)
    if call.step and (graph.effects is None or graph.effects.written):
        call.step.forget()
    try:
        if options.intercept:
            return options.intercept(call.path, graph, graph.all_inputs(inputs))
        return graph(graph.all_inputs(inputs), call.step)
    except Faulty as faulty:
        faults[faulty.culprit] = faulty.fault
        if not call.in_pieces:
            raise
    call.is_outdated = True  # the pieces before this one have run, so the call cannot start again
    return graph.captured(*inputs)
