"""Dynamo, set up for the regions of one class in one model. Like blocks share its compiled graphs."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from rewriter.capture.compiler import compile_graph
from rewriter.engine.log import Fallback, GraphLog
from rewriter.options import Options
from rewriter.torch_internals import capture_settings, forget_compiled


@dataclass
class Call:
    """One call of a region."""

    module: nn.Module
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    only_if_matched: bool
    graphs: list[GraphLog] = field(default_factory=list)  # those that ran, in order
    compiled: bool = False


_current: ContextVar[Call] = ContextVar("current_call")
_serial = itertools.count()


def _enter(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


def forward_source(module: nn.Module) -> str:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", _enter.__code__)
    return f"{code.co_filename}:{code.co_firstlineno}"


class Tracer:
    def __init__(self, options: Options) -> None:
        # Dynamo files compiled graphs under a code object, so each tracer gets one of its own.
        self._code = _enter.__code__.replace(co_name=f"region_{next(_serial)}")
        entry, backend = FunctionType(self._code, globals()), _backend(options)
        self._whole = torch.compile(entry, backend=backend, dynamic=True, fullgraph=True)
        self._in_pieces = torch.compile(entry, backend=backend, dynamic=True)
        self.graph_break: Fallback | None = None
        self.stopped: Fallback | None = None

    def run(self, call: Call, *, in_pieces: bool) -> Any:
        """In one piece, a failure to capture raises before any of the region has run."""
        token = _current.set(call)
        try:
            with capture_settings(in_pieces=in_pieces):
                entry = self._in_pieces if in_pieces else self._whole
                if getattr(call.forward, "__self__", None) is call.module and inspect.ismethod(call.forward):
                    # With the module as an argument, one graph serves every like block.
                    return entry(call.forward.__func__, (call.module, *call.args), call.kwargs)
                return entry(call.forward, call.args, call.kwargs)
        finally:
            _current.reset(token)

    def close(self) -> None:
        forget_compiled(self._code)


def _backend(options: Options) -> Callable[..., Any]:
    # Dynamo keeps backends for the life of the process, so this one must not hold the model.
    def rewriter(captured: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        call = _current.get()
        call.compiled = True
        paths = {id(module): path for path, module in call.module.named_modules()}
        source = forward_source(call.module)
        graph = compile_graph(captured, example_inputs, options, paths, source, only_if_matched=call.only_if_matched)

        def run(*inputs: Any) -> Any:
            _current.get().graphs.append(graph.log)
            return graph(*inputs)

        return run

    return rewriter
