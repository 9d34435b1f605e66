"""Keeps a compiled graph from being slower than it need be: than the original, or than kernels chosen for its size."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from rewriter.numerics.reference import Replay
from rewriter.plan.fallback import Fallback, Kind
from rewriter.timing.race import device_of, seconds_of

LARGE_ACTIVATIONS, LARGE_IN_ALL = 1 << 17, 1 << 22  # elements; for a smaller call, nothing here applies
_GROWTH = 4
_RATIO, _SECONDS, _ROUNDS = 1.1, 1e-3, 5  # a clear loss, which has to show in every round


class Outgrown(Exception):
    """The call needs a graph of its own size. Nothing has run."""


def activations(inputs: Iterable[Any]) -> int:
    return sum(x.numel() for x in inputs if isinstance(x, Tensor) and not isinstance(x, nn.Parameter))


def is_clear_loss(before: float, after: float) -> bool:
    return after >= max(_RATIO * before, before + _SECONDS)


@dataclass
class TunedRange:
    would_choose_otherwise: Callable[[Sequence[Any]], bool] | None
    may_give_way: bool  # to the original
    size: int | None = None  # of the call that the kernels were chosen for
    limit: int | None = None  # calls of this size and more need another graph
    is_due: bool = False  # to be timed against the original
    has_given_way: bool = False

    def note(self, size: int, inputs: Sequence[Any]) -> bool:
        """`size` counts the activations that the region was called with. Returns whether that is news."""
        if self.size is None:
            self.size = size
        if self.limit or size < (limit := max(_GROWTH * self.size, LARGE_ACTIVATIONS)):
            return False
        if self.has_given_way or (self.would_choose_otherwise and self.would_choose_otherwise(inputs)):
            self.limit = limit
        else:
            self.size, self.is_due = size, self.may_give_way
        return True

    def loss(self, replay: Replay, original: Callable[..., Any], ours: Callable[..., Any]) -> Fallback | None:
        self.is_due = False
        tensors = [x for x in replay.inputs if isinstance(x, Tensor)]
        is_large = activations(tensors) >= LARGE_ACTIVATIONS or sum(map(Tensor.numel, tensors)) >= LARGE_IN_ALL
        if not self.may_give_way or not is_large or any(x.is_meta for x in tensors):
            return None

        def seconds(run: Callable[..., Any]) -> float:
            replay.rewind()
            return seconds_of(lambda: run(*replay.inputs), device_of(tensors))

        before = after = float("inf")
        for _ in range(_ROUNDS):
            before, after = min(before, seconds(original)), min(after, seconds(ours))
            if not is_clear_loss(before, after):
                return None
        self.has_given_way = True
        times = f"{after * 1e3:.1f} ms a call, against {before * 1e3:.1f} ms"
        return Fallback(Kind.SLOWER, f"the compiled graph took {times} for the original, so it runs as captured")
