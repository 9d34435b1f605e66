"""Lets a region's calls go straight to its own code, where its graph would be no faster.

A large graph is raced on its first call. For a small one, the way in through Dynamo's guards may cost more than the
graph saves, and only whole calls show that. Those cannot be repeated, so some real calls are timed by turns.
"""

import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from rewriter._torch.dispatch import is_any_autocast_on
from rewriter.frontend.call import size_of
from rewriter.timing.race import Race, winner

RACE_FROM = 32  # calls; a model that is called less often has no time to win
_ROUNDS, _MARGIN = 8, 1.02
_MATCHLESS_CALLS = 8  # of one kind; until then, one may still take a branch that holds a match
_MOST_KINDS = 64
_OURS, _ORIGINAL = "ours", "original"


def kind_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Calls of one kind take about as long, and likely the same branches. None unless they are on a CPU."""
    kind: list[Any] = [is_any_autocast_on()]
    for x in (*args, *kwargs.values()) if kwargs else args:
        if type(x) is Tensor:
            if not x.is_cpu or x.is_nested:
                return None
            kind += x.shape, x.dtype
        else:
            kind.append(x if type(x) in (bool, int, str) else size_of([x]))
    return tuple(kind)


class Bypass:
    def __init__(self) -> None:
        self.kinds: set[Hashable] = set()  # of the calls that take it
        self.is_counting, self.is_racing = True, False
        self._calls = 0  # of small graphs
        self._matchless: Counter[Hashable] = Counter()
        self._racing: Hashable = None
        self._times = Race()

    def open(self, kind: Hashable) -> None:
        if kind is not None and len(self.kinds) < _MOST_KINDS:
            self.kinds.add(kind)

    def note_matchless_call(self, kind: Hashable) -> bool:
        """Returns whether such calls take the bypass from now on."""
        if len(self._matchless) < _MOST_KINDS or kind in self._matchless:
            self._matchless[kind] += 1
        if self._matchless[kind] >= _MATCHLESS_CALLS:
            self.open(kind)
        return kind in self.kinds

    def note_small_call(self, kind: Hashable) -> None:
        self._calls += 1
        if self._calls % RACE_FROM == 0:  # a race that has not ended by the next one was for a rare kind
            self._racing, self._times = kind, Race({_ORIGINAL: [], _OURS: []})
            self.is_racing = kind is not None

    def run(self, kind: Hashable, original: Callable[[], Any], ours: Callable[[], Any]) -> tuple[Any, str | None]:
        """One turn of the race, if the call is of its kind. After the last, it gives the times if ours has lost."""
        if kind != self._racing:
            return ours(), None
        times = self._times
        name = _ORIGINAL if len(times[_ORIGINAL]) <= len(times[_OURS]) else _OURS
        start, result = time.perf_counter(), (ours if name == _OURS else original)()
        times[name].append(time.perf_counter() - start)
        if len(times[_OURS]) < _ROUNDS or name != _OURS:
            return result, None
        self.is_counting, self.is_racing, best = False, False, times.best
        figures = f"{best[_OURS] * 1e6:.0f} µs, against {best[_ORIGINAL] * 1e6:.0f} µs"
        return result, figures if winner(best, _OURS, _MARGIN) == _ORIGINAL else None
