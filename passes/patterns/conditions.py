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


def require_per_channel(what: str, tensor: Tensor, x: Tensor) -> None:
    """One value for each channel of x; along the other axes it may vary or broadcast."""
    require(tensor.is_floating_point(), f"{what} is not a real floating-point tensor")
    require(broadcasts_to(tensor, x), f"{what} broadcasts the input to a larger shape")
    require(
        tensor.dim() > 0 and same_size(tensor.size(-1), x.size(-1)),
        f"{what} does not run along the last axis",
    )
