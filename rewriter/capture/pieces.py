"""Regions whose graph breaks. Dynamo's own hook runs these, and picks among their graphs frame by frame."""

from collections.abc import Callable
from typing import Any

from rewriter.capture import causes
from rewriter.capture.backend import dynamo_backend
from rewriter.capture.call import Call, current_call
from rewriter.torch_internals.dynamo import capture_settings
from rewriter.torch_internals.frames import Scope, TracedFrame

_RESTLESS = 2  # traces for a changed number, after which Dynamo is to leave open each number that changes


class Pieces:
    def __init__(self, has_symbolic_sizes: bool) -> None:
        self.has_run = False
        self._dynamic = has_symbolic_sizes
        self._bounds = [0]  # the sizes from which calls have graphs of their own
        self._frames: dict[tuple[int, bool], tuple[TracedFrame, Callable[..., Any]]] = {}
        self._changed_numbers = 0

    def run(self, call: Call, scope: Scope, may_compile: bool) -> Any:
        is_restless = self._changed_numbers >= _RESTLESS
        key = max(bound for bound in self._bounds if bound <= call.size), is_restless
        if key not in self._frames:
            frame, dynamic = TracedFrame({}), None if is_restless else self._dynamic
            self._frames[key] = frame, frame.compiled(dynamo_backend(), dynamic=dynamic, guard_fail_fn=_note_cause)
        frame, compiled = self._frames[key]
        with capture_settings(in_pieces=True, floats_may_vary=is_restless, integers_may_vary=is_restless):
            result = (compiled if may_compile else frame.without_compiling())(**scope)
        self.has_run = True
        self._changed_numbers += call.was_traced and causes.is_a_number(call.cause)
        self._bounds += [x.pace.limit for x in call.graphs if x.pace and x.pace.limit and not x.suits(call.size)]
        return result

    def close(self) -> None:
        for frame, _ in self._frames.values():
            frame.close()


def _note_cause(failure: Any) -> None:
    if call := current_call.get(None):
        found = [call.cause, *(causes.of_guard(line, call.parameters()) for line in failure.reason.splitlines())]
        call.cause = max(filter(None, found), key=causes.is_a_number, default="")
