"""A linear layer, as `nn.Linear` has it, transposed as in `x @ w + b` and `addmm`, or as an einsum."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from rewriter.extend import (
    Anything,
    Exact,
    Found,
    Match,
    Pattern,
    as_pattern,
    aten,
    call,
    is_cast,
    is_reshape,
    read,
    same_shape,
    same_size,
    value,
)

from .contractions import einsum_orders

_LINEARS = (aten.linear.default, aten.mm.default, aten.addmm.default)


@dataclass
class _Einsum(Pattern):
    """An einsum that replaces the last axis of `x` by way of a matrix, which is `weight` or `columns`."""

    x: Pattern
    weight: Pattern
    columns: Pattern

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        expr, covered = read(term)
        for pair, (rows, matrix, result) in einsum_orders(expr):
            if rows and result and rows[:-1] == result[:-1] and len({*rows, result[-1]}) == len(rows) + 1:
                for axes, form in (([result[-1], rows[-1]], self.weight), ([rows[-1], result[-1]], self.columns)):
                    if matrix == axes and same_size(value(pair[0]).size(-1), value(pair[1]).size(axes.index(rows[-1]))):
                        yield from as_pattern([self.x, form]).match(pair, found.cover(covered))


@dataclass
class Linear:
    """One layer within a pattern. Its variables begin with `name`."""

    name: str

    def of(self, x: Pattern) -> Pattern:
        weight, columns, bias = (Exact(f"{self.name}_{part}") for part in ("weight", "columns", "bias"))
        product = call(aten.matmul.default, x, columns) | call(aten.mm.default, x, columns)
        product |= _Einsum(x, weight, columns)
        stock = call(aten.linear.default, x, weight, Anything(f"{self.name}_bias"))
        return (
            stock
            | call(aten.addmm.default, bias, x, columns)
            | (product | call(aten.linear.default, x, weight)) + bias
            | product
        )

    def is_layer(self, m: Match) -> bool:
        """False for a product of two activations, or a sum that is no bias."""
        weight, columns, bias = self._parts(m)
        matrix, axis = (columns, 1) if weight is None else (weight, 0)
        return matrix.dim() == 2 and (bias is None or same_shape(bias.shape, [matrix.size(axis)]))

    def _parts(self, m: Match) -> list[Any]:
        return [getattr(m, f"{self.name}_{part}") for part in ("weight", "columns", "bias")]

    def parameters(self, m: Match) -> tuple[Tensor, Tensor | None]:
        weight, columns, bias = self._parts(m)
        return columns.t() if weight is None else weight, bias


def real_users(node: Node) -> list[Node]:
    """The users of `node`, looking through casts and reshapes."""
    return [x for user in node.users for x in (real_users(user) if is_cast(user) or is_reshape(user) else [user])]


def linears_in_sum(term: Any, depth: int = 8) -> list[Node]:
    target = getattr(term, "target", None)
    if depth and (is_cast(term) or is_reshape(term) or target in (aten.add.Tensor, aten.mul.Tensor)):
        return [linear for arg in term.args[:2] for linear in linears_in_sum(arg, depth - 1)]
    return [term] if target in _LINEARS or is_quantized_product(term) else []


def is_quantized_product(term: Any) -> bool:
    """Whether it is a library's own operator, such as NF4's, that takes a weight of 8 bits or fewer."""
    target = getattr(term, "target", None)
    is_packed = "pack_mm" in str(target)  # ATen's own, for weights in int4 and int8
    if getattr(target, "namespace", "aten") in ("aten", "rewriter") and not is_packed:
        return False
    given = [x for x in value(term.all_input_nodes) if isinstance(x, Tensor)]
    if not (isinstance(result := value(term), Tensor) and result.is_floating_point() and result.dim() > 1):
        return False
    has_rows = any(x.is_floating_point() and same_shape(x.shape[:-1], result.shape[:-1]) for x in given)
    return has_rows and any(x.dim() > 1 and (x.element_size() == 1 or not x.is_floating_point()) for x in given)


def feeds_linears(node: Node) -> bool:
    return bool(users := real_users(node)) and all(x.target in _LINEARS or is_quantized_product(x) for x in users)
