"""A function under torch.compile that calls us where Dynamo would trace: for a frame that none of its traces fits.

So a call that fits a trace pays for nothing of ours, and a trace gets our settings without the caller's seeing them.
"""

import itertools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

import torch
import torch._dynamo
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import convert_frame, eval_frame, trace_rules
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import CheckFunctionManager, DeletedGuardManagerWrapper, _get_closure_vars
from torch._dynamo.types import ConvertFrameReturn
from torch.fx.experimental.symbolic_shapes import ShapeEnv

compile_lock = convert_frame.compile_lock  # Dynamo holds it during each trace
_serial = itertools.count()
_at_the_start: ContextVar[Callable[[Any], None] | None] = ContextVar("at_the_start", default=None)


def _enter(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    comptime(_start)
    return forward(*args, **kwargs)


def _start(context: Any) -> None:
    if callback := _at_the_start.get():
        callback(context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output)


class Trace:
    """Dynamo's bytecode for one frame, with the guards under which it holds."""

    def __init__(self, converted: Any) -> None:
        self.converted, self._guards = converted, converted.guarded_code.guard_manager

    def sources(self) -> Iterator[str]:
        """Where the values that it has guards on come from, as expressions for `Frame.value_at`."""
        managers = [self._guards.root]
        for manager in managers:
            managers += manager.get_child_managers()
            if hasattr(manager, "get_key_value_managers"):
                managers += (x for pair in manager.get_key_value_managers().values() for x in pair if x)
            yield manager.get_source()

    def add_guard(self, holds: Callable[[Any], bool], text: str) -> None:
        root = self._guards.root
        stack = [None] if "arg2" in root.add_epilogue_lambda_guard.__doc__ else []  # newer ones take the user's
        root.add_epilogue_lambda_guard(holds, [text], *stack)

    def failed_guard(self, frame: "Frame") -> str:
        """In Dynamo's words, which are only for showing."""
        failed = self._guards.check_verbose(frame.locals).verbose_code_parts
        for text in failed:  # where one guard on sizes fails, Dynamo names them all
            with suppress(Exception):
                if not frame.value_at(text):
                    return text
        return failed[0] if failed else ""


def drop(traces: Collection[Trace]) -> None:
    """Dynamo keeps a trace's guards until one of the classes that they name dies, and its symbols for good."""
    guards = {id(trace._guards) for trace in traces}
    finalizers: Any = weakref.finalize
    for finalizer, entry in finalizers._registry.copy().items() if guards else ():
        owner = getattr(entry.func.func, "__self__", None) if type(entry.func) is partial else None
        if type(owner) is CheckFunctionManager and id(getattr(owner, "guard_manager", None)) in guards:
            finalizer.detach()
    for manager in (trace._guards for trace in traces):
        if manager.cache_entry is not None and manager.extra_state is not None:
            manager.extra_state.invalidate(manager.cache_entry, DeletedGuardManagerWrapper("it was dropped"))
    for method in vars(ShapeEnv).values() if guards else ():
        if hasattr(method, "cache_clear"):
            method.cache_clear()


class Frame:
    """One that is about to run."""

    def __init__(self, frame: Any, is_entry: bool, convert: Callable[[], Any]) -> None:
        self.code: CodeType = frame.f_code
        self.locals: Mapping[str, Any] = frame.f_locals
        self.is_entry = is_entry  # and not one of those that Dynamo goes on with after a break
        self._globals, self._convert = frame.f_globals, convert
        self.untraced = ConvertFrameReturn(apply_to_code=False)  # it runs as written, this once

    @property
    def has_traces(self) -> bool:
        return bool(eval_frame._debug_get_cache_entry_list(self.code))

    def value_at(self, source: str) -> Any:
        return eval(_compiled(source), {"L": self.locals, "G": self._globals}, _get_closure_vars())

    def trace(self, at_the_start: Callable[[Any], None] | None) -> Trace | None:
        """None if Dynamo passes over the frame. `at_the_start` gets its record of the entry's trace."""
        token = _at_the_start.set(at_the_start)
        try:
            converted = self._convert()
        finally:
            _at_the_start.reset(token)
        if converted.guarded_code:
            return Trace(converted)
        if not self.is_entry:
            self.untraced = converted
        return None


class CompiledFunction:
    """Makes calls under Dynamo, with traces that no other such function shares."""

    def __init__(self, backend: Callable[..., Any], on_miss: Callable[[Frame], Trace | None], whole: bool) -> None:
        """If it is `whole`, a graph break raises. Dynamo keeps both callbacks, so they must not hold a model."""

        def rewriter(*args: Any) -> Any:  # Dynamo tells whose a trace is by its backend
            return backend(*args)

        def callback(given: Any, *rest: Any) -> Any:
            frame = Frame(given, given.f_code is code, lambda: convert(given, *rest))
            if not frame.is_entry and whole:  # such as a constructor that the traced code has left to be called
                return frame.untraced
            if not frame.is_entry and trace_rules.check(frame.code):  # torch's own, which Dynamo does not trace
                return convert(given, *rest)
            trace = on_miss(frame)
            return trace.converted if trace else frame.untraced

        self._code = code = _enter.__code__.replace(co_name=f"region_{next(_serial)}")
        self._function = FunctionType(code, dict(globals()))  # Dynamo keeps its graphs among the globals
        compiler = torch._dynamo.optimize(rewriter, nopython=whole)
        compiler(self._function)  # which marks it as worth tracing, whatever its arguments
        convert: Any = getattr(compiler, "callback", None)  # there is none if Dynamo is turned off
        self._callback: Any = convert and callback

    def run(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As torch.compile's own wrapper does, but without its settings for a trace, which cost a fifth of a call."""
        prior = set_eval_frame(None)
        try:
            set_eval_frame(self._callback)
            return self._function(forward, args, kwargs)
        finally:
            set_eval_frame(prior)

    def close(self) -> None:
        torch._dynamo.reset_code(self._code)


def is_forced_eager() -> bool:
    return eval_frame._stance.stance == "force_eager"


def name_of(source: Any) -> str:
    """A source is where a traced value came from. Its name is an expression in L and G."""
    return source.name() if callable(source.name) else source.name


@lru_cache(maxsize=1 << 14)
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<guard>", "eval")
