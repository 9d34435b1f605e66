"""The sizes of call that a graph's kernels were chosen for, and when a graph has to be timed again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

_LARGE_ACTIVATIONS, _LARGE_IN_ALL = 1 << 17, 1 << 22  # elements; a smaller call's time is mostly noise
_GROWTH = 4  # a call this many times as large may have other winners


class Outgrown(Exception):
    """The call needs a graph of its own size. Nothing has run."""


def is_large(activations: int, weights: int) -> bool:
    return activations >= _LARGE_ACTIVATIONS or activations + weights >= _LARGE_IN_ALL


def is_worth_timing(inputs: Sequence[Any]) -> bool:
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    weights = sum(x.numel() for x in tensors if isinstance(x, nn.Parameter))
    return is_large(sum(map(Tensor.numel, tensors)) - weights, weights) and not any(x.is_meta for x in tensors)


@dataclass
class TunedRange:
    would_choose_otherwise: Callable[[Sequence[Any]], bool] | None
    may_give_way: bool  # to the original, if that is clearly faster
    size: int | None = None  # of the call that the kernels were chosen for
    limit: int | None = None  # calls of this size and more need another graph
    is_due: bool = False  # to be timed against the original
    has_given_way: bool = False

    def is_outgrown_by(self, size: int) -> bool:
        """Whether such a call is due to be timed."""
        return not self.limit and self.size is not None and size >= max(_GROWTH * self.size, _LARGE_ACTIVATIONS)

    def note(self, size: int, inputs: Sequence[Any]) -> bool:
        """`size` counts the activations that the region was called with. Returns whether the range has changed."""
        if self.size is None:
            self.size = size
        if not self.is_outgrown_by(size):
            return False
        if self.has_given_way or (self.would_choose_otherwise and self.would_choose_otherwise(inputs)):
            self.limit = max(_GROWTH * self.size, _LARGE_ACTIVATIONS)
        else:
            self.size, self.is_due = size, self.may_give_way
        return True
