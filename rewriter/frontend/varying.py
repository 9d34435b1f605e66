"""Learns which Python numbers change from call to call, or from block to block, for a new trace to leave open."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rewriter._torch.frames import Frame

# How many values must have been seen. An integer that has had two is more likely a setting than a count.
_ENOUGH = {float: 2, int: 3}
_ITEM = re.compile(r"(.+\.\w+)\['([^']*)'\]")  # of a dict that an attribute holds


class Varying:
    def __init__(self) -> None:
        self._seen: defaultdict[str, dict[str, set[Any]]] = defaultdict(dict)  # by function, and then by source

    def note(self, frame: Frame, guarded: Mapping[str, Any]) -> None:
        """Takes in the values that a trace has guards on, by their sources."""
        for source, x in guarded.items():
            if _is_a_number(x):
                self._seen[function_of(frame)].setdefault(source, set()).add(x)

    def changed(self, frame: Frame, kind: type) -> list[str]:
        """The sources of this kind of number that have had enough values, with those that they have now."""
        found = []
        for source, seen in self._seen[function_of(frame)].items():
            with suppress(Exception):  # this call does not have it
                if type(x := frame.value_at(source)) is kind and _is_a_number(x) and len({*seen, x}) >= _ENOUGH[kind]:
                    found.append(source)
        return found

    def forget_constants(self) -> None:
        """The sources that have had one value. Each adapter's name leaves some behind."""
        for function, sources in self._seen.items():
            self._seen[function] = {source: seen for source, seen in sources.items() if len(seen) > 1}


class Strengths:
    """Floats that a dict holds by name. A new adapter's strength is a change too, though it has a new source."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, str], dict[str, float]] = {}  # by function, and by the dict's source

    def note(self, frame: Frame, guarded: Mapping[str, Any]) -> None:
        read: defaultdict[tuple[str, str], dict[str, float]] = defaultdict(dict)
        for source, x in guarded.items():
            if type(x) is float and (item := _ITEM.fullmatch(source)):
                read[function_of(frame), item[1]][item[2]] = x
        self._latest |= read

    def changed(self, frame: Frame) -> list[str]:
        found = []
        for (function, source), then in self._latest.items():
            with suppress(Exception):  # this call does not have it
                now = frame.value_at(source) if function == function_of(frame) else {}
                if all(type(x) is float for x in now.values()):
                    found += [f"{source}['{name}']" for name in now.keys() - then if now[name] not in then.values()]
        return found


def _is_a_number(x: Any) -> bool:
    return type(x) is int or (type(x) is float and math.isfinite(x))


def function_of(frame: Frame) -> str:
    """Without the line at which Dynamo resumes it."""
    return "" if frame.is_entry else re.sub(r"_\d+", "", frame.code.co_name)


def float_name(function: str, source: str) -> str:
    """The same for the strengths of all adapters, which a dict holds by their names."""
    return f"{function}:" + (f"{item[1]}[*]" if (item := _ITEM.fullmatch(source)) else source)
