"""The normal form in which the matcher reads arithmetic.

`a - b` reads as `a + b * -1`, `a / b` as `a * reciprocal(b)`, `addcmul` as a sum and a product, and so on.
The graph itself is not changed, so code that no rule matches keeps its own operators and roundings.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from rewriter._torch import OpOverload
from rewriter.ir.aliasing import Memory, is_pure
from rewriter.ir.nodes import arguments, aten, is_cast, is_tensor, value

ADD, MUL = aten.add.Tensor, aten.mul.Tensor


class Expr(NamedTuple):
    """A call in normal form. Its arguments are nodes, constants or further calls."""

    target: OpOverload
    args: tuple[Any, ...]


def _times(a: Any, b: Any) -> Any:
    return a if b == 1 else Expr(MUL, (a, b))


def _sum(a: Any, b: Any, alpha: Any) -> Expr:
    return Expr(ADD, (a, _times(b, alpha)))


def _difference(a: Any, b: Any, alpha: Any) -> Expr:
    return _sum(a, -b, alpha) if isinstance(b, int | float) else _sum(a, _times(b, alpha), -1)


def inverse(a: Any) -> Any:
    return 1 / a if isinstance(a, int | float) and a else Expr(aten.reciprocal.default, (a,))


def _root(a: Any) -> Expr:
    return Expr(aten.sqrt.default, (a,))


def _power(a: Any, exponent: Any) -> Any:
    known = {2: Expr(MUL, (a, a)), 0.5: _root(a), -0.5: inverse(_root(a)), -1: inverse(a)}
    return (isinstance(exponent, int | float) and known.get(exponent)) or Expr(aten.pow.Tensor_Scalar, (a, exponent))


def _baddbmm(bias: Any, a: Any, b: Any, beta: Any, alpha: Any) -> Any:
    product = _times(Expr(aten.bmm.default, (a, b)), alpha)
    return product if beta == 0 else Expr(ADD, (product, _times(bias, beta)))


_NORMAL_FORMS: dict[Any, Callable[..., Any]] = {
    aten.add.Tensor: _sum,
    aten.sub.Tensor: _difference,
    aten.rsub.Scalar: lambda a, b, alpha: _difference(b, a, alpha),
    aten.addcmul.default: lambda a, b, c, factor: _sum(a, Expr(MUL, (b, c)), factor),
    aten.baddbmm.default: _baddbmm,
    aten.neg.default: lambda a: Expr(MUL, (a, -1)),
    aten.div.Tensor: lambda a, b: Expr(MUL, (a, inverse(b))),
    aten.square.default: lambda a: _power(a, 2),
    aten.rsqrt.default: lambda a: _power(a, -0.5),
    aten.pow.Tensor_Scalar: _power,
}


def normal_form(target: OpOverload, args: tuple[Any, ...]) -> Expr:
    return _NORMAL_FORMS[target](*args) if target in _NORMAL_FORMS else Expr(target, args)


def is_copy(term: Any) -> bool:
    """Whether it is a `clone`, or the `* 1` that `1 / x` leaves behind."""
    if not isinstance(term, Node):
        return False
    return term.target == aten.clone.default or (term.target == MUL and term.args[1:] == (1,))


def read(term: Any) -> tuple[Expr | None, list[Node]]:
    """The call that `term` stands for, looking through casts, and the nodes that the reading covers."""
    if isinstance(term, Expr):
        return term, []
    covered = []
    while is_cast(term) or is_copy(term):
        covered.append(term)
        term = term.args[0]
    if not (isinstance(term, Node) and isinstance(term.target, OpOverload)):
        return None, []
    return normal_form(term.target, tuple(arguments(term).values())), [*covered, term]


def number(term: Any) -> Any:
    """The number that `term` is, or None. It is symbolic when it was computed from a size."""
    if isinstance(term, Expr):
        inner = number(term.args[0]) if term.target == aten.reciprocal.default else None
        return None if inner is None else 1 / inner
    known = _constant(term) if is_tensor(term) else value(term)
    known = known.item() if isinstance(known, torch.Tensor) and known.is_floating_point() else known
    is_number = isinstance(known, int | float | torch.SymInt | torch.SymFloat) and not isinstance(known, bool)
    return known if is_number else None


def _constant(node: Node, depth: int = 5) -> torch.Tensor | None:
    """The value of a 0-d tensor that is made from constants alone, such as `torch.tensor(2 / pi).sqrt()`."""
    if node.op == "get_attr":  # torch 2.7 gives it no fake value
        stored = getattr(node.graph.owning_module, str(node.target))
        return stored.cpu() if type(stored) is torch.Tensor and not (stored.is_meta or stored.dim()) else None
    if not is_tensor(node) or value(node).dim() or depth == 0:
        return None
    if not is_pure(node) or "empty" in str(node.target) or Memory(node.graph).writes_to([node]):
        return None
    inputs = {arg: _constant(arg, depth - 1) for arg in node.all_input_nodes}
    if any(x is None for x in inputs.values()):
        return None
    args, kwargs = map_arg((node.args, node.kwargs), inputs.get)
    on_cpu = {"device": "cpu"} if "device" in kwargs else {}
    return node.target(*args, **{**kwargs, **on_cpu})  # type: ignore[operator]
