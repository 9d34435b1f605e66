"""A matrix product, whether it is written as matmul, bmm or einsum."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from rewriter.extend import Found, Number, Pattern, as_pattern, aten, read, value

_MATMULS = (aten.matmul.default, aten.bmm.default, aten.mm.default)


def scaled(x: Pattern, name: str) -> Pattern:
    """`x`, with or without a constant factor."""
    return x * Number(name) | x


def subscripts(equation: str, ranks: list[int]) -> list[list[str]] | None:
    """The axis names of each operand and of the result, with `...` written out. None if the result is implicit."""
    operands, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    names = operands.split(",")
    hidden = {rank - len(name) + 1 for name, rank in zip(names, ranks, strict=True) if "." in name}
    if not arrow or len(hidden) > 1:
        return None
    dots = [str(axis) for axis in range(max(hidden, default=0))]
    return [[axis for letter in name for axis in (dots if letter == "." else letter)] for name in (*names, result)]


def einsum_orders(expr: Any) -> Iterator[tuple[Sequence[Node], list[list[str]]]]:
    """The two operands of an einsum with its `subscripts`, as written and then exchanged. Nothing for another call."""
    is_einsum = expr is not None and expr.target == aten.einsum.default and len(operands := expr.args[1]) == 2
    if is_einsum and (names := subscripts(expr.args[0], [value(x).dim() for x in operands])):
        left, right, result = names
        yield operands, [left, right, result]
        yield operands[::-1], [right, left, result]


@dataclass(frozen=True)
class Axes:
    """For each tensor, the permutation that puts it in matmul's order."""

    orders: dict[str, list[int]]  # of "left", "right" and "result"

    def is_in_order(self, name: str) -> bool:
        return self.orders[name] == sorted(self.orders[name])

    def ordered(self, name: str, x: Tensor) -> Tensor:
        return x if self.is_in_order(name) else x.permute(self.orders[name])

    def result(self, product: Tensor) -> Tensor:
        order = self.orders["result"]
        return product if self.is_in_order("result") else product.permute([order.index(i) for i in sorted(order)])


def _axes(left: list[str], right: list[str], result: list[str], leader: str) -> Axes | None:
    given = {"left": left, "right": right, "result": result}
    rows, columns = [a for a in left if a not in right], [a for a in right if a not in left]
    summed = [a for a in left if a in right and a not in result]
    batch = [a for a in given[leader] if a not in rows + columns + summed]
    wanted = {"left": batch + rows + summed, "right": batch + summed + columns, "result": batch + rows + columns}
    is_product = len(rows) == len(columns) == len(summed) == 1 and len(set(batch)) == len(batch)
    if not is_product or any(sorted(given[name]) != sorted(wanted[name]) for name in given):
        return None
    return Axes({name: [given[name].index(axis) for axis in wanted[name]] for name in given})


@dataclass
class Contraction(Pattern):
    """`left @ right` on matrices, up to the order of axes. Binds `name` to the Axes."""

    left: Pattern
    right: Pattern
    name: str
    leader: str  # "left" or "result": the tensor whose batch axes set their order

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        expr, covered = read(term)
        options = [(pair, _axes(a, b, result, self.leader)) for pair, (a, b, result) in einsum_orders(expr)]
        if expr and expr.target in _MATMULS and min(value(x).dim() for x in expr.args) > 1:
            options = [(expr.args, Axes({"left": [], "right": [], "result": []}))]
        for pair, axes in options:
            if axes:
                for inner in as_pattern([self.left, self.right]).match(pair, found.cover(covered)):
                    yield from inner.bind(self.name, axes)
