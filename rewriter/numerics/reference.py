"""Runs several forms of one graph from the same state, and judges them against the original by the accuracy policy."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewriter._torch import pytree
from rewriter.errors import summary
from rewriter.numerics.tolerance import ALLOWED_RATIO, FLOOR, error
from rewriter.numerics.widening import higher_precision

_FLIPPED_ROWS = 0.05


class Outcome(NamedTuple):
    """All that a run leaves behind."""

    returned: Any
    seen: list[Any]  # the results and the inputs that were written to, as they were after the run
    random_states: list[Tensor]


class Replay:
    """Each run starts from the inputs' values and the random state that held when this was made."""

    def __init__(self, inputs: Sequence[Any], written: Sequence[int], may_draw: bool) -> None:
        self.inputs, self._written = inputs, [inputs[i] for i in written]
        devices = {x.device for x in inputs if isinstance(x, Tensor) and x.device.type not in ("cpu", "meta")}
        self._devices = [torch.device("cpu"), *devices] if may_draw else []
        self._start = self._outcome(())

    def run(self, function: Callable[..., Any]) -> Outcome:
        self.rewind()
        return self._outcome(function(*self.inputs))

    def has_drawn(self, outcome: Outcome) -> bool:
        return not all(map(torch.equal, outcome.random_states, self._start.random_states))

    def rewind(self) -> None:
        self.settle_on(self._start)

    def settle_on(self, outcome: Outcome) -> Any:
        """Leaves things as if that run had been the only one."""
        with torch.no_grad():
            for x, values in zip(self._written, outcome.seen, strict=False):
                _unexpanded(x).copy_(_unexpanded(values, like=x))
        for device, state in zip(self._devices, outcome.random_states, strict=True):
            _random_module(device).set_rng_state(state, *_as_argument(device))
        return outcome.returned

    def _outcome(self, returned: Any) -> Outcome:
        seen = [*self._written, *pytree.tree_leaves(returned)]
        if self._written:  # a result may be a view of such an input
            seen = pytree.tree_map_only(Tensor, torch.clone, seen)
        states = [_random_module(device).get_rng_state(*_as_argument(device)) for device in self._devices]
        return Outcome(returned, seen, states)


def _unexpanded(x: Tensor, like: Tensor | None = None) -> Tensor:
    strides = (x if like is None else like).stride()
    return x[tuple(slice(None if stride else 1) for stride in strides)] if 0 in strides else x


def _random_module(device: torch.device) -> Any:
    return torch if device.type == "cpu" else torch.get_device_module(device)


def _as_argument(device: torch.device) -> list[torch.device]:
    return [] if device.type == "cpu" else [device]


class Judgement(NamedTuple):
    is_right: bool
    error: float
    original_error: float
    why_not_exact: str = ""  # if so, the error is against the original

    def __str__(self) -> str:
        if self.why_not_exact:
            return f"a difference of {self.error:.1e}, over the one rounding that is allowed as {self.why_not_exact}"
        return f"an error of {self.error:.1e}, where the original has {self.original_error:.1e}"


class Reference:
    def __init__(self, replay: Replay, original: Callable[..., Any], decides: bool) -> None:
        """If the graph `decides`, as a router does, a near tie may fall the other way in a few rows."""
        self._replay, self._original, self._decides = replay, original, decides
        self.outcome = replay.run(original)

    @cached_property
    def _exact(self) -> list[Any] | str:
        """The original's results in higher precision, or why they cannot be had."""
        if self._replay.has_drawn(self.outcome):
            return "its random numbers would be others in higher precision"

        def widely(*inputs: Any) -> Any:
            with higher_precision(self.outcome.seen):
                return self._original(*inputs)

        try:
            exact = self._replay.run(widely).seen
        except Exception as failure:
            return f"the run in higher precision failed ({summary(failure)})"
        has_its_shapes = all(map(_have_one_shape, exact, self.outcome.seen))
        return exact if has_its_shapes else "its results have other shapes in higher precision"

    def accepts(self, outcome: Outcome) -> bool:
        """As `judge`, but it spares the wider run if the two differ by no more than one rounding."""
        return agree(outcome, self.outcome, 1) or self.judge(outcome).is_right

    def judge(self, outcome: Outcome) -> Judgement:
        """That of the worst result."""
        originals = self.outcome.seen
        if not _are_alike(outcome.seen, originals):
            return Judgement(False, math.inf, 0.0)
        if isinstance(self._exact, str):
            return Judgement(agree(outcome, self.outcome, 1), error(outcome.seen, originals), 0.0, self._exact)
        results = zip(outcome.seen, originals, self._exact, strict=True)
        tensors = [result for result in results if isinstance(result[1], Tensor)]
        judgements = [_judge(*(_without_worst_rows(*result) if self._decides else result)) for result in tensors]
        return max(judgements, key=lambda j: (not j.is_right, j.error), default=Judgement(True, 0.0, 0.0))

    def is_repeatable(self) -> bool:
        return agree(self._replay.run(self._original), self.outcome, 1)


def agree(a: Outcome, b: Outcome, roundings: int) -> bool:
    if not _are_alike(a.seen, b.seen):
        return False
    pairs = ((x, y) for x, y in zip(a.seen, b.seen, strict=True) if isinstance(y, Tensor))
    return all(error(x, y) <= roundings * _rounding(y.dtype) for x, y in pairs)


def _judge(new: Tensor, old: Tensor, exact: Tensor) -> Judgement:
    new_error, old_error = error(new, exact, old), error(old, exact, old)
    by_chance = 1 + 8 / math.sqrt(max(old.numel(), 1))  # the errors of a few numbers are no steady measure
    is_right = new_error <= max(FLOOR, ALLOWED_RATIO * by_chance * old_error) or error(new, old) <= _rounding(old.dtype)
    return Judgement(is_right, new_error, old_error)


def _without_worst_rows(*results: Tensor) -> list[Tensor]:
    width = results[0].size(-1) if results[0].dim() > 1 else 1
    if results[0].numel() < 2 * width or not width:
        return list(results)
    rows = [x.cpu().reshape(-1, width) for x in results]
    errors = (rows[0].to(torch.complex64) - rows[2].to(torch.complex64)).abs().nan_to_num(0).sum(1)
    kept = errors.argsort()[: -math.ceil(_FLIPPED_ROWS * len(errors))]
    return [x[kept] for x in rows]


def _rounding(dtype: torch.dtype) -> float:
    return max(FLOOR, torch.finfo(dtype).eps) if dtype.is_floating_point or dtype.is_complex else 0.0


def _have_one_shape(a: Any, b: Any) -> bool:
    return getattr(a, "shape", None) == getattr(b, "shape", None)


def _are_alike(news: Sequence[Any], olds: Sequence[Any]) -> bool:
    def kind(x: Any) -> Any:
        return (x.shape, x.dtype) if isinstance(x, Tensor) else x if isinstance(x, int) else type(x)

    return list(map(kind, news)) == list(map(kind, olds))
