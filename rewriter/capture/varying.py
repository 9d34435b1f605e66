"""Learns which Python values change from call to call, or from block to block, so that a new trace leaves them open."""

import math
from collections.abc import Iterable
from contextlib import suppress
from types import ModuleType
from typing import Any

from rewriter.errors import RewriteError
from rewriter.torch_internals.frames import Namespace, Scope, name_of, value_at
from rewriter.torch_internals.variables import has_looked_into, keep_symbolic, only_append

# How many values must have been seen. An integer or a list that has had two is more likely a setting than a count.
_ENOUGH = {float: 2, int: 3, list: 3}
Open = dict[Any, Any]  # values, by their sources


class Varying:
    def __init__(self) -> None:
        self.imports: Namespace = {}  # where the sources among the globals start
        self._seen: dict[Any, set[float]] = {}
        self._refused: set[Any] = set()

    def note(self, fixed: Iterable[Any], scope: Scope, namespace: Namespace) -> None:
        """`fixed` are the sources whose values a trace has taken for granted."""
        self.imports |= {name: x for name, x in namespace.items() if isinstance(x, ModuleType)}
        for source, x in self._values(fixed, scope).items():
            self._seen.setdefault(source, set()).add(_measure(x))

    def in_call(self, scope: Scope) -> Open:
        values = self._values((source for source in self._seen if source not in self._refused), scope)
        return {
            source: x for source, x in values.items() if len({*self._seen[source], _measure(x)}) >= _ENOUGH[type(x)]
        }

    def refuse(self, values: Open) -> None:
        """The trace failed with these open. Lists are the likelier cause, since the code may do more than append."""
        self._refused.update([source for source, x in values.items() if type(x) is list] or values)

    def _values(self, sources: Iterable[Any], scope: Scope) -> Open:
        found = {}
        for source in sources:
            with suppress(Exception):  # this call does not have it
                x = value_at(name_of(source), scope, self.imports)
                if type(x) in _ENOUGH and math.isfinite(_measure(x)):
                    found[source] = x
        return found


def _measure(x: Any) -> float:
    return len(x) if type(x) is list else x


def leave_open(values: Open, trace: Any) -> None:
    for source, x in values.items():
        if type(x) is list:
            only_append(trace, source)
        else:
            keep_symbolic(trace, source, x)


def require_unread(values: Open, trace: Any) -> None:
    if any(type(x) is list and has_looked_into(trace, x) for x in values.values()):
        raise RewriteError("a list that is appended to is also read under another name")
