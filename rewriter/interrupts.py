"""An exception from outside the running code, such as a time limit, is the caller's and no fault of a graph."""

import ctypes
import dis
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from traceback import walk_stack
from types import FrameType, TracebackType
from typing import Any

_RAISING = {dis.opmap[name] for name in ("RAISE_VARARGS", "RERAISE")}
_pending: ContextVar[list[BaseException] | None] = ContextVar("pending", default=None)


class Interrupted(BaseException):
    """Takes an interrupt's place on its way up, so that no `except Exception` in a compiler takes it for a failure."""


@contextmanager
def passing_interrupts() -> Iterator[None]:
    """Around a compile. What a signal's handler raises in here comes out as it is, whoever would have caught it."""
    if _pending.get() is not None:
        yield
        return
    pending: list[BaseException] = []
    is_main = threading.current_thread() is threading.main_thread()  # handlers run in no other
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()} if is_main else {}
    callers = {frame for frame, _ in walk_stack(sys._getframe(1))}
    relays = {
        number: partial(_relay, handler, pending, callers)
        for number, handler in handlers.items()
        if callable(handler) and handler is not signal.default_int_handler
    }
    _pending.set(pending)
    try:
        for number, relay in relays.items():
            _set_handler(number, relay)
        yield
    finally:
        _pending.set(None)
        for number, relay in relays.items():
            if signal.getsignal(number) is relay:
                _set_handler(number, handlers[number])
        if pending:
            raise pending[0] from None


def _set_handler(number: int, handler: Any) -> None:
    """Python's alone. `signal.signal` also resets the system's flags, and a native handler such as faulthandler's."""
    sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *_: 0
    sigaction(int(number), None, native := ctypes.create_string_buffer(256))  # more than any system's struct takes
    signal.signal(number, handler)
    sigaction(int(number), native, None)


def _relay(
    handler: Callable[..., Any], pending: list[BaseException], callers: set[FrameType], number: int, frame: Any
) -> None:
    try:
        handler(number, frame)
    except Exception as error:
        if _pending.get() is not pending:  # the compile is over, and someone has kept this handler
            raise
        pending.append(error)
        if not any(_must_finish(x) for x, _ in walk_stack(frame) if x not in callers):
            raise Interrupted from None


def _must_finish(frame: FrameType) -> bool:
    """Half an import, or half a change of torch's modes, would break every later compile."""
    return frame.f_code.co_name in ("<module>", "__enter__", "__exit__")


def raise_interrupt(caught: BaseException | None = None) -> None:
    """Raises the interrupt that had to wait, or the one behind an exception that was caught, if there is one."""
    pending, seen = _pending.get(), set()
    callers = {frame for frame, _ in walk_stack(sys._getframe(2))}  # one may be handling an earlier request's
    while caught and id(caught) not in seen and getattr(caught.__traceback__, "tb_frame", None) not in callers:
        if _is_an_interrupt(caught):
            if pending is None:
                raise caught
            pending.append(caught)
        seen.add(id(caught))
        caught = caught.__cause__ or caught.__context__
    if pending:
        raise Interrupted


def _is_an_interrupt(error: BaseException) -> bool:
    """Whether a signal's handler has raised it, or another thread has thrown it into this one."""
    steps, step = list[TracebackType](), error.__traceback__
    while step:
        steps.append(step)
        step = step.tb_next
    if not steps or not isinstance(error, Exception):
        return False
    # Not the catcher's frame: reading its locals would keep the error there, with weak references to the weights.
    if any(_is_a_handlers(x.tb_frame) for x in steps[1:]):
        return True
    # Native code raises only Python's own errors and those of its package, and no statement has raised this one.
    kind, last = type(error), steps[-1]
    is_foreign = kind is TimeoutError or kind.__module__.partition(".")[0] not in ("builtins", "torch")
    return is_foreign and not error.args and last.tb_frame.f_code.co_code[last.tb_lasti] not in _RAISING


def _is_a_handlers(frame: FrameType) -> bool:
    """A handler is given a signal's number and the frame that it has interrupted."""
    given = [y for x in frame.f_locals.values() for y in (x if type(x) is tuple else [x])]
    if frame.f_back and any(x is frame.f_back for x in given) and any(type(x) is int for x in given):
        return True
    return any(getattr(signal.getsignal(x), "__code__", None) is frame.f_code for x in signal.valid_signals())
