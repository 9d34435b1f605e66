"""Conditions that several rules share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rewriter.extend import Found, Pattern, broadcasts_to, require, same_size


@dataclass
class Where(Pattern):
    """`pattern`, at a node that `holds` accepts."""

    holds: Callable[[Any], bool]
    pattern: Pattern

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        return (inner for inner in self.pattern.match(term, found) if self.holds(term))


def require_floating(what: str, x: Tensor) -> None:
    require(x.is_floating_point(), f"{what} is not a real floating-point tensor")


def require_per_channel(what: str, tensor: Tensor, x: Tensor) -> None:
    """Refuses unless `tensor` has one value for each channel of x. Along the other axes it may vary or broadcast."""
    require_floating(what, tensor)
    require(broadcasts_to(tensor, x), f"{what} broadcasts the input to a larger shape")
    require(tensor.dim() > 0 and same_size(tensor.size(-1), x.size(-1)), f"{what} does not run along the last axis")
