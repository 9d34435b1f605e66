"""Finds out which function of one tensor a run of elementwise operators computes, by evaluating it.

Only analytic operators are followed. Two such functions that agree on an interval agree everywhere,
so a few hundred points settle it; a `clamp` or a `where` could hide anything between them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from rewriter.extend import Found, Pattern, aten, is_cast, is_tensor, number, value
from rewriter.ops import ACTIVATIONS

_ANALYTIC = {
    *(aten.add.Tensor, aten.sub.Tensor, aten.rsub.Scalar, aten.mul.Tensor, aten.div.Tensor, aten.addcmul.default),
    *(aten.neg.default, aten.square.default, aten.pow.Tensor_Scalar, aten.reciprocal.default),
    *(aten.tanh.default, aten.sigmoid.default, aten.exp.default, aten.erf.default),
    *(aten.gelu.default, aten.silu.default),
}
_SAME = 2e-6  # lets sqrt(2 / pi) be written with six digits
_SAME_IN_FP64 = 1e-13
_CLOSE = 0.03  # takes in the other approximations of GELU


def _inputs(term: Any) -> list[Node]:
    if is_cast(term):
        return [term.args[0]]
    is_analytic = isinstance(term, Node) and term.target in _ANALYTIC
    return [arg for arg in term.all_input_nodes if not isinstance(number(arg), int | float)] if is_analytic else []


def _path(term: Node, source: Node, depth: int = 16) -> set[Node] | None:
    if term is source:
        return set()
    path = {term}
    for arg in _inputs(term):
        if depth == 0 or arg < source or (inner := _path(arg, source, depth - 1)) is None:
            return None
        path |= inner
    return path if _inputs(term) else None


@dataclass(frozen=True)
class Curve:
    node: Node
    source: Node

    @cached_property
    def _distances(self) -> dict[str, float]:
        x = torch.linspace(-12.01, 12, 400, dtype=torch.float64, device="cpu")
        y = self._at(self.node, x)
        return {name: float((y - function(x)).abs().max()) for name, function in ACTIVATIONS.items()}

    def _at(self, node: Node, x: Tensor) -> Any:
        if node is self.source:
            return x
        if is_cast(node):
            return self._at(_inputs(node)[0], x)
        if not _inputs(node):
            return torch.tensor(number(node), dtype=x.dtype, device=x.device)
        args, kwargs = map_arg((node.args, node.kwargs), lambda arg: self._at(arg, x))
        return node.target(*args, **kwargs)  # type: ignore[operator]

    @property
    def name(self) -> str | None:
        """The key in `ops.ACTIVATIONS` of the function that this is."""
        same = _SAME_IN_FP64 if value(self.node).dtype == torch.float64 else _SAME
        return next((name for name, distance in self._distances.items() if distance < same), None)

    def is_close_to(self, name: str) -> bool:
        return self._distances[name] < _CLOSE


@dataclass
class Elementwise(Pattern):
    """Any analytic function of `source`. Binds `name` to a Curve."""

    source: Pattern
    name: str

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        source = term
        for _ in range(16):
            if not (inputs := _inputs(source)) or not is_tensor(source := inputs[0]):
                return
            if (path := _path(term, source)) is not None:
                for bound in self.source.match(source, found.cover(list(path))):
                    yield from bound.bind(self.name, Curve(term, source))
