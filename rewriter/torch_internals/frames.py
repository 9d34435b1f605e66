"""One trace of `enter`, which is Dynamo's guards and rewritten bytecode. It is called without Dynamo's hook."""

import builtins
import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
import torch._dynamo
from torch._dynamo import eval_frame
from torch._dynamo.guards import _get_closure_vars

from rewriter.torch_internals.dynamo import enter, prepare_trace

Scope = dict[str, Any]  # a call's arguments, by name; guards call it L
Namespace = dict[str, Any]  # the globals that Dynamo has made for a trace; guards call it G
cache_entries = eval_frame._debug_get_cache_entry_list
ENTERS_GLOBALS = {"__name__": enter.__module__, "__builtins__": vars(builtins), "prepare_trace": prepare_trace}
_serial = itertools.count()


class Frame:
    """`run` takes what the traced function takes, and may be called if the guards accept that."""

    def __init__(self, namespace: Namespace, guards: Any = None, code: CodeType | None = None) -> None:
        self.namespace, self._guards = namespace, guards
        self.condition = ""  # an expression that must hold besides the guards
        self.run: Any = code and FunctionType(code, namespace)

    def guards(self) -> Any:
        return self._guards

    def accepts(self, scope: Scope) -> bool:
        return (guards := self.guards()) is not None and guards.root.check(scope) and self.meets_its_condition(scope)

    def meets_its_condition(self, scope: Scope) -> bool:
        return not self.condition or value_at(self.condition, scope, self.namespace)

    def failed_guard(self, scope: Scope) -> str:
        failed = guards.check_verbose(scope).verbose_code_parts if (guards := self.guards()) else []
        for text in failed:  # where one guard on sizes fails, Dynamo names them all
            with suppress(Exception):
                if not value_at(text, scope, self.namespace):
                    return text
        return failed[0] if failed else self.condition

    def close(self) -> None:
        self._guards = None


class TracedFrame(Frame):
    """Dynamo files what it learns under a code object, so a copy of `enter` makes it trace afresh."""

    def __init__(self, imports: Namespace) -> None:
        super().__init__({**ENTERS_GLOBALS, **imports})
        self._code = enter.__code__.replace(co_name=f"region_{next(_serial)}")

    def compiled(self, backend: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
        """The function under torch.compile, with hooks such as `guard_export_fn` among the settings."""
        return torch._dynamo.optimize(backend, **settings)(FunctionType(self._code, self.namespace))

    def without_compiling(self) -> Callable[..., Any]:
        return torch._dynamo.run(FunctionType(self._code, self.namespace))

    def settle(self) -> bool:
        """Takes the bytecode that Dynamo has made, if it has made any."""
        for entry in cache_entries(self._code):
            self.run = entry.code and FunctionType(entry.code, self.namespace)
        return bool(self.run)

    def guards(self) -> Any:
        # Asked for each time, since Dynamo withdraws them on a reset, and when an object that they name is freed.
        entries = cache_entries(self._code)
        return entries[0].guard_manager if entries and entries[0].code else None

    def close(self) -> None:
        torch._dynamo.reset_code(self._code)


def scope_of(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Scope:
    """What `enter` takes. With the module among the arguments, one trace serves every like block."""
    if isinstance(forward, MethodType):
        args, forward = (forward.__self__, *args), forward.__func__
    scope = {"forward": forward, "args": args, "kwargs": kwargs}
    return {**scope, "picked": Picked(scope)}


class Picked:
    """Gives the value of an expression in a call's arguments. Dynamo has no source for `table[key]` with any key."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __getitem__(self, expression: str) -> Any:
        return value_at(expression, self._scope, {})


def is_forced_eager() -> bool:
    return eval_frame._stance.stance == "force_eager"


def name_of(source: Any) -> str:
    """A source is where a traced value came from. Its name is an expression in L and G."""
    return source.name() if callable(source.name) else source.name


def value_at(name: str, scope: Mapping[str, Any], namespace: Namespace) -> Any:
    return eval(_compiled(name), {"L": scope, "G": namespace}, _get_closure_vars())


@lru_cache(maxsize=1 << 14)
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<guard>", "eval")
