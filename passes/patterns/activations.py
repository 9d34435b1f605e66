"""Finds out which function of one tensor a run of elementwise operators computes, by evaluating it.

Only smooth operators are followed, since a `clamp` or a `where` could hide anything between two points. Smooth ones can
still build a cap far out, or a narrow window. So the points span the dtype's whole range, and more are put wherever an
intermediate value comes close to zero, which is where such a feature has to be.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from rewriter.extend import Found, Pattern, aten, is_cast, is_tensor, number, source_of, value
from rewriter.ops import ACTIVATIONS

from .paths import path_to

_ARITHMETIC = {aten.add.Tensor, aten.sub.Tensor, aten.rsub.Scalar, aten.mul.Tensor, aten.div.Tensor, aten.neg.default}
_RATIONAL = {aten.addcmul.default, aten.square.default, aten.pow.Tensor_Scalar, aten.reciprocal.default}
_CURVES = {getattr(aten, name).default for name in ("tanh", "sigmoid", "exp", "erf", "gelu", "silu")}
_SMOOTH = _ARITHMETIC | _RATIONAL | _CURVES
_SAME = 2e-6  # lets sqrt(2 / pi) be written with six digits
_SAME_IN_FP64 = 1e-13
_CLOSE = 0.03  # takes in the other approximations of GELU
_MOST_NODES = 48
_REFINEMENTS, _MOST_INTERVALS = 10, 2000  # each grid is eight times as fine as the one before


def inputs_of(term: Any) -> list[Node]:
    """The operands of a smooth elementwise operator, without its constants; none if `term` is anything else."""
    if is_cast(term):
        return [term.args[0]]
    if not isinstance(term, Node) or term.target not in _SMOOTH:
        return []
    if term.target == aten.pow.Tensor_Scalar and not (isinstance(term.args[1], int | float) and term.args[1] % 1 == 0):
        return []  # a root of a square is an absolute value
    return [arg for arg in term.all_input_nodes if not isinstance(number(arg), int | float)]


def _path(term: Node, source: Node) -> set[Node] | None:
    return path_to(term, lambda x: x is source, lambda x: [] if x < source else inputs_of(x), _MOST_NODES)


def _whole_range(dtype: torch.dtype) -> Tensor:
    largest = min(torch.finfo(dtype).max, 1e100)  # whose cube float64 still holds
    sizes = torch.logspace(-12, math.log10(largest), 1000, dtype=torch.float64, device="cpu")
    return torch.cat([sizes, -sizes, _near_zero()]).sort().values


def _largest(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max if dtype.is_floating_point else 0


def _near_zero() -> Tensor:
    return torch.linspace(-12.01, 12, 400, dtype=torch.float64, device="cpu")


def _refined(x: Tensor, intermediates: Iterable[Tensor]) -> Tensor:
    """More points around each one where a value changes its sign, or is smaller than at both neighbours."""
    is_critical = torch.zeros(len(x) - 2, dtype=torch.bool, device="cpu")
    for y in intermediates:
        before, here, after = y[:-2], y[1:-1], y[2:]
        is_dip = here.abs() < torch.maximum(before.abs(), after.abs()) * (1 - 1e-9)
        is_critical |= (is_dip & (here.abs() <= torch.minimum(before.abs(), after.abs()))) | (before * here < 0)
    shares = torch.linspace(0, 1, 17, dtype=torch.float64, device="cpu")
    return torch.lerp(x[:-2, None][is_critical], x[2:, None][is_critical], shares)[:_MOST_INTERVALS].unique()


@dataclass(frozen=True)
class Activation:
    """The elementwise function that takes `source` to `node`."""

    node: Node
    source: Node

    def _values(self, x: Tensor) -> dict[Node, Tensor]:
        values = {self.source: x}

        def known(arg: Node) -> Tensor:
            return values[arg] if arg in values else torch.tensor(number(arg), dtype=x.dtype, device="cpu")

        for node in sorted(_path(self.node, self.source) or ()):
            if is_cast(node):
                values[node] = values[source_of(node)]
            else:
                args, kwargs = map_arg((node.args, node.kwargs), known)
                values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return values

    @cached_property
    def _distances(self) -> dict[str, float]:
        y = self._values(x := _near_zero())[self.node]
        return {name: float((y - function(x)).abs().max()) for name, function in ACTIVATIONS.items()}

    def _is_everywhere(self, function: Callable[[Tensor], Tensor], tolerance: float) -> bool:
        """Whether it equals `function` wherever it is not NaN, as `exp(x) / (1 + exp(x))` is far out."""
        dtype = max(value(self.source).dtype, value(self.node).dtype, key=_largest)
        x = _near_zero().to(dtype)  # some steps are there for their rounding, as in `(x + 2**23) - 2**23`
        rounding = tolerance + 4 * torch.finfo(dtype).eps * (1 + x.abs())
        if ((self._values(x)[self.node] - function(x.double())).abs() > rounding).any():
            return False
        x = _whole_range(dtype)
        for _ in range(_REFINEMENTS):
            values, expected = self._values(x), function(x)
            if ((values[self.node] - expected).abs() > tolerance * (expected.abs() + x.abs().clamp(max=1))).any():
                return False
            if len(x := _refined(x, values.values())) < 3:
                break
        return True

    @cached_property
    def name(self) -> str | None:
        """The key in `ops.ACTIVATIONS` of the function that this is."""
        same = _SAME_IN_FP64 if value(self.node).dtype == torch.float64 else _SAME
        likely = (name for name, distance in self._distances.items() if distance < same)
        return next((name for name in likely if self._is_everywhere(ACTIVATIONS[name], same)), None)

    def is_close_to(self, name: str) -> bool:
        return self._distances[name] < _CLOSE


@dataclass
class Elementwise(Pattern):
    """Any smooth function of `source`. Binds `name` to an Activation."""

    source: Pattern
    name: str

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        source = term
        for _ in range(16):
            if not (inputs := inputs_of(source)) or not is_tensor(source := inputs[0]):
                return
            if (path := _path(term, source)) is not None and value(term).is_floating_point():
                for bound in self.source.match(source, found.cover(path)):
                    yield from bound.bind(self.name, Activation(term, source))
