"""Finds the most linears that can run in 8 bits with the whole output's error within a budget."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from rewriter.lossy.switches import Setting, Switchboard

MARGIN = 0.85  # a choice may use this much of the budget, since other inputs have other errors
SEARCH_PASSES = 6
MOST_PASSES = 3 + SEARCH_PASSES  # the choice so far, all linears, their effects, and the search
_CLOSE_ENOUGH = 0.95
ErrorWith = Callable[[Setting], float]  # one pass of the whole model


class Fit(NamedTuple):
    error: float
    possible: int  # the linears of this call that could run in 8 bits
    admitted: int


def fit(board: Switchboard, max_error: float, error_with: ErrorWith, is_new: bool) -> Fit:
    """Sets the switches.

    A choice that `is_new`, or was made for other weights, has to meet the margin. It is made afresh if its error has
    halved. Otherwise a choice only tightens.
    """
    target = MARGIN * max_error
    error = error_with(tried := Setting(lambda name: name not in board.kept))
    if is_new and board.kept and not error >= board.error / 2:
        board.kept = {}
        error = error_with(tried := Setting(lambda name: True))
    names = tried.met - board.kept.keys()
    if names and not error <= (target if is_new else max_error):
        order, costs = _ranked(board, names, error_with)
        count, error = _search(costs, error, target, lambda count: error_with(Setting(set(order[:count]).__contains__)))
        reason = f"with it the output's error would be over {MARGIN:.0%} of max_error={max_error}"
        board.kept, board.error = board.kept | dict.fromkeys(order[count:], reason), error or target
        for name in order[count:]:
            board.weights.drop(name)
    board.admitted = board.measured.keys() - board.kept.keys()
    return Fit(error, len(tried.met), len(tried.met - board.kept.keys()))


def _ranked(board: Switchboard, names: set[str], error_with: ErrorWith) -> tuple[list[str], list[float]]:
    """The least harm for the work first, with the squared effects so far: the errors are about independent."""
    effects: dict[str, float] = {}
    error_with(Setting(lambda name: False, effects))
    for name in names:
        board.measured[name] = replace(board.measured[name], effect=effects.get(name, board.measured[name].error))
    squares = {name: (board.measured[name].effect or 0) ** 2 for name in names}
    order = sorted(names, key=lambda name: (squares[name] / board.measured[name].flops, name))
    return order, list(accumulate((squares[name] for name in order), initial=0.0))


def _search(
    costs: Sequence[float], of_all: float, target: float, error_of: Callable[[int], float]
) -> tuple[int, float]:
    """How many of the linears fit, and their error. It interpolates, and halves where that makes no headway."""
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
