"""Turns on as many knobs as fit a budget for the error of the whole output. It knows nothing of what they do."""

import threading
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from torch import nn

MARGIN = 0.85  # a choice may use this much of the budget, since other inputs have other errors
SEARCH_PASSES = 6
MOST_PASSES = 3 + SEARCH_PASSES  # the choice so far, all knobs, their estimates, and the search
_CLOSE_ENOUGH = 0.95  # of the target; the search stops there


class Knob(NamedTuple):
    name: str
    saving: float  # in any unit
    harm: float  # an estimate of the relative error that it causes


@dataclass
class Setting:
    """Which knobs are on for some calls."""

    is_on: Callable[[str], bool] | None  # None: the calls are lossless, and nothing is measured in them either
    is_a_trial: bool = True  # it overrides the choice, and may meet knobs that the budget has not seen
    estimates: bool = False  # the calls are to estimate each knob's harm
    met: set[str] = field(default_factory=set)  # the knobs that could have been on


class Knobs(ABC):
    """One model's knobs of one technique, and the choice among them."""

    def __init__(self, has_budget: bool) -> None:
        self.off: dict[str, str] = {}  # for the budget's sake, with the reason
        self.confirmed: set[str] | None = set() if has_budget else None  # to fit it; None if all may be on
        self.error = 0.0  # of the whole output, when `off` was chosen
        self._thread = threading.local()

    @abstractmethod
    def known(self) -> Mapping[str, Knob]:
        """Those that calls have met so far."""

    @abstractmethod
    def forget_changed(self) -> bool:
        """Forgets the knobs whose measurements no longer hold. Returns whether there were any."""

    @abstractmethod
    def forget(self, names: Collection[str]) -> None: ...

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """The measurements and the choice, as JSON can hold them."""

    @abstractmethod
    def adopt(self, state: Mapping[str, Any], model: nn.Module) -> None:
        """Takes the `state` of a model with the same weights."""

    def turn_off(self, name: str, reason: str) -> None:
        self.off[name] = reason

    def turn_all_off(self, reason: str) -> None:
        for name in self.known():
            self.turn_off(name, reason)
        self.confirmed = set()

    def is_on(self, name: str) -> bool:
        return self.confirmed is None or name in self.confirmed

    @property
    def setting(self) -> Setting | None:
        """This thread's, while a call of the whole model is under way."""
        return getattr(self._thread, "setting", None)

    @contextmanager
    def under(self, setting: Setting) -> Iterator[None]:
        before, self._thread.setting = self.setting, setting
        try:
            yield
        finally:
            self._thread.setting = before


class Fit(NamedTuple):
    error: float
    possible: int  # the knobs that this call could have on
    chosen: int


def fit(sets: Sequence[Knobs], target: float, error_with: Callable[[Sequence[Setting]], float]) -> Fit:
    """Makes one choice for several models. `error_with` is one pass, with a setting for each.

    An earlier choice stays if it meets the target, unless its error has halved.
    """

    def choices() -> list[Setting]:
        return [Setting(partial(_is_outside, set(knobs.off))) for knobs in sets]

    error = error_with(tried := choices())
    if any(knobs.off and not error >= knobs.error / 2 for knobs in sets):
        for knobs in sets:
            knobs.off = {}
        error = error_with(tried := choices())
    met = [(index, name) for index, setting in enumerate(tried) for name in setting.met]
    if (on := [(index, name) for index, name in met if name not in sets[index].off]) and not error <= target:
        error_with([Setting(lambda name: False, estimates=True) for _ in sets])
        known = [knobs.known() for knobs in sets]
        each = {(index, name): known[index][name] for index, name in on}
        # The least harm for the saving comes first. The errors are about independent, so their squares add up.
        order = sorted(on, key=lambda key: (each[key].harm ** 2 / each[key].saving, key))

        def error_of(count: int) -> float:
            names = ({name for owner, name in order[:count] if owner == index} for index in range(len(sets)))
            return error_with([Setting(some.__contains__) for some in names])

        count, error = _search(
            list(accumulate((each[key].harm ** 2 for key in order), initial=0.0)), error, target, error_of
        )
        for index, name in order[count:]:
            sets[index].error = error or target
            sets[index].turn_off(name, f"with it the output's error would be over {target:.2g}, its share of max_error")
    for knobs in sets:
        knobs.confirmed = knobs.known().keys() - knobs.off.keys()
    return Fit(error, len(met), sum(name not in sets[index].off for index, name in met))


def _is_outside(names: Collection[str], name: str) -> bool:
    return name not in names


def _search(
    costs: Sequence[float], of_all: float, target: float, error_of: Callable[[int], float]
) -> tuple[int, float]:
    """How many of the knobs fit, and their error. It interpolates, and halves where that makes no headway."""
    (low, low_error), (high, high_error), misses = (0, 0.0), (len(costs) - 1, of_all), 0
    for _ in range(SEARCH_PASSES):
        if high - low < 2 or low_error > _CLOSE_ENOUGH * target:
            break
        share = ((0.98 * target) ** 2 - low_error**2) / (min(high_error, 1e9) ** 2 - low_error**2)
        count = bisect_right(costs, costs[low] + share * (costs[high] - costs[low])) - 1
        count = min(count, (low + high) // 2) if misses > 1 else count
        count = min(max(count, low + 1), high - 1)
        if (error := error_of(count)) <= target:
            low, low_error, misses = count, error, 0
        else:
            high, high_error, misses = count, error, misses + 1
    return low, low_error
