"""Learns which Python values change from call to call, or from block to block, so that a new trace leaves them open."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from types import ModuleType
from typing import Any

from rewriter.torch_internals import variables
from rewriter.torch_internals.frames import Namespace, Scope, name_of, value_at

# How many values must have been seen. An integer or a list that has had two is more likely a setting than a count.
_ENOUGH = {float: 2, int: 3, list: 3}
_MEASURED, _TABLES = (*_ENOUGH, str), (list, tuple, dict)
Values = dict[Any, Any]  # by their sources


@dataclass
class Open:
    """What one trace is not to take for granted."""

    scalars: Values = field(default_factory=dict)
    logs: Values = field(default_factory=dict)  # lists that are only appended to
    tables: dict[Any, tuple[Any, Any]] = field(default_factory=dict)  # each with the source of the key it is read at
    constants: Values = field(default_factory=dict)  # the other floats, if any is open

    def __bool__(self) -> bool:
        return bool(self.scalars or self.logs)

    def tell(self, scope: Scope, trace: Any) -> None:
        variables.read_context_variables(trace)
        for source, x in self.scalars.items():
            variables.keep_open(trace, source, x)
        for source, x in self.constants.items():
            variables.keep_fixed(trace, source, x)
        for source in self.logs:
            variables.only_append(trace, source)
        for source, (container, key) in self.tables.items():
            variables.only_pick(trace, source, container, key, scope["picked"])

    @property
    def has_floats(self) -> bool:
        return float in map(type, self.scalars.values())

    def apart(self, trace: Any, scope: Scope, namespace: Namespace) -> str:
        """An expression for a guard: no open container is one that the trace knows by another name."""
        own = {**self.logs, **{source: container for source, (container, _) in self.tables.items()}}
        others = _values(
            set(variables.guarded_sources(trace)) - set(own) if own else (), scope, namespace, (list, dict)
        )
        pairs = [(a, b) for a, b in product(own, others) if type(own[a]) is type(others[b])]
        pairs += product(self.logs, self.tables)
        return " and ".join(f"{name_of(a)} is not {name_of(b)}" for a, b in pairs)


class Varying:
    def __init__(self) -> None:
        self.imports: Namespace = {}  # where the sources among the globals start
        self._seen: dict[Any, set[Any]] = {}
        self._read_at: dict[Any, set[Any]] = {}  # for a container, the sources that may have been its only key
        self._refused: set[Any] = set()

    def note(self, trace: Any, scope: Scope, namespace: Namespace) -> None:
        """Takes in the values that a trace has taken for granted."""
        self.imports |= {name: x for name, x in namespace.items() if isinstance(x, ModuleType)}
        fixed = {source: _measure(x) for source, x in self._values(variables.fixed_sources(trace), scope).items()}
        for source, x in fixed.items():
            self._seen.setdefault(source, set()).add(x)
        for table, (key, *others) in variables.items_read(trace).items():
            if not others:
                self._read_at[table] = {at for at, x in fixed.items() if x == key and variables.is_given(at)}

    def in_call(self, scope: Scope) -> Open:
        values, found = self._values(self._seen, scope), Open()
        counts = {source: len({*self._seen[source], _measure(x)}) for source, x in values.items()}
        for source, container in self._values(self._read_at, scope, _TABLES).items():
            for key in sorted(self._read_at[source] & set(values), key=name_of):
                if (counts[key] > 1 or variables.is_the_regions_own(key)) and _can_pick(container, values[key]):
                    found.tables[source], found.scalars[key] = (container, key), values[key]
        for source, x in values.items():
            if counts[source] >= _ENOUGH.get(type(x), math.inf) and source not in found.tables:
                (found.logs if type(x) is list else found.scalars)[source] = x
        if found.has_floats:
            found.constants = {at: x for at, x in values.items() if type(x) is float and at not in found.scalars}
        return found

    def refuse(self, failed: Open) -> None:
        """A trace failed with these open. Containers are the likelier cause, since code may do more with them."""
        self._refused.update(failed.tables or failed.logs or failed.scalars)

    def _values(self, sources: Iterable[Any], scope: Scope, kinds: tuple[type, ...] = _MEASURED) -> Values:
        return _values((source for source in sources if source not in self._refused), scope, self.imports, kinds)


def _values(sources: Iterable[Any], scope: Scope, namespace: Namespace, kinds: tuple[type, ...]) -> Values:
    found = {}
    for source in sources:
        with suppress(Exception):  # this call does not have it
            x = value_at(name_of(source), scope, namespace)
            if type(x) in kinds and (type(x) is not float or math.isfinite(x)):
                found[source] = x
    return found


def _measure(x: Any) -> Any:
    return len(x) if type(x) is list else x


def _can_pick(container: Any, key: Any) -> bool:
    if type(container) is dict:
        return type(key) in (int, str) and key in container
    return type(key) is int and -len(container) <= key < len(container)
