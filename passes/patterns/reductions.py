"""The ways to take a mean, a mean square or a variance over an axis, for the norms to share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rewriter.extend import (
    Anything,
    Found,
    Match,
    Number,
    Pattern,
    as_pattern,
    aten,
    call,
    is_reshape,
    require,
    same_shape,
    value,
)

from .conditions import require_floating


@dataclass
class Unsqueezed(Pattern):
    """`pattern`, with or without a new last axis. If with, that binds `name`."""

    pattern: Pattern
    name: str

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        yield from self.pattern.match(term, found)
        if is_reshape(term) and same_shape(value(term).shape, [*value(term.args[0]).shape, 1]):
            for bound in found.cover([term]).bind(self.name, term):
                yield from self.pattern.match(term.args[0], bound)


@dataclass
class Reduction:
    """One mean within a pattern. Its variables begin with `name`."""

    name: str

    def _over(self) -> tuple[Pattern, Pattern]:
        return Anything(f"{self.name}_axes"), Anything(f"{self.name}_keepdim")

    def _in_fp32(self) -> Pattern:
        return (as_pattern(None) | torch.float32).named(f"{self.name}_dtype")

    def kept(self, pattern: Pattern) -> Pattern:
        """`pattern`, after which an axis that the reduction dropped may be put back."""
        return Unsqueezed(pattern, f"{self.name}_restored")

    def mean(self, x: Pattern) -> Pattern:
        total = call(aten.sum.dim_IntList, x, *self._over(), self._in_fp32())
        averaged = self.kept(total) * Number(f"{self.name}_factor")
        return self.kept(call(aten.mean.dim, x, *self._over(), self._in_fp32())) | averaged

    def of_var_mean(self, x: Pattern, index: int) -> Pattern:
        """The variance is result 0 of `torch.var_mean`, and the mean is result 1."""
        axes, keepdim = self._over()
        correction = Anything(f"{self.name}_{'unused' if index else 'correction'}")
        both = call(aten.var_mean.correction, x, axes, correction=correction, keepdim=keepdim)
        return (both | call(aten.var_mean.dim, x, axes, correction, keepdim))[index]

    def mean_square(self, x: Pattern) -> Pattern:
        size = call(aten.abs.default, x)
        length = call(aten.linalg_vector_norm.default, x, 2, *self._over())
        length |= call(aten.linalg_norm.default, x, as_pattern(2) | None, *self._over())
        return self.mean(x * x | size * size) | length * length * Number(f"{self.name}_factor")

    def variance(self, x: Pattern, mean: Pattern) -> Pattern:
        axes, keepdim = self._over()
        correction = Anything(f"{self.name}_correction")
        stock = call(aten.var.correction, x, axes, correction=correction, keepdim=keepdim)
        by_moments = self.mean_square(x) - mean * mean
        return (
            self.mean_square(x - mean)
            | by_moments
            | call(aten.clamp_min.default, by_moments, 0)
            | call(aten.clamp.default, by_moments, 0, None)
            | stock
            | call(aten.var.dim, x, axes, correction, keepdim)
            | self.of_var_mean(x, 0)
        )

    def check(self, m: Match, x: Tensor) -> None:
        axes, keepdim, restored, factor, correction = (
            getattr(m, f"{self.name}_{key}") for key in ("axes", "keepdim", "restored", "factor", "correction")
        )
        require_floating("the input", x)
        require(
            x.dtype != torch.float64 or getattr(m, f"{self.name}_dtype") is None, "it is summed in a lower precision"
        )
        named = sorted(axis % max(x.dim(), 1) for axis in axes or range(x.dim()))
        over = f"axis {named[0]}" if len(named) == 1 else f"axes {named}"
        require(named == [x.dim() - 1], f"the {self.name} is over {over}, not the last")
        require(bool(keepdim) == (restored is None), f"the {self.name} drops its axis, so it broadcasts along another")
        if factor is not None:
            is_mean = math.isclose(float(factor) * int(x.size(-1)), 1, rel_tol=1e-7)
            require(is_mean, "the sum is not divided by the number of channels")
        is_corrected = correction or (correction is None and f"{self.name}_correction" in m)
        require(not is_corrected, "the variance has Bessel's correction")
