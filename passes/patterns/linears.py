"""A linear layer, with its weight as `nn.Linear` has it or transposed, as in `x @ w + b` and GPT-2's `addmm`."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rewriter.extend import Anything, Exact, Match, Pattern, aten, call, same_shape


@dataclass
class Linear:
    """One layer within a pattern. Its variables begin with `name`."""

    name: str

    def of(self, x: Pattern) -> Pattern:
        weight, columns, bias = (Exact(f"{self.name}_{part}") for part in ("weight", "columns", "bias"))
        product = call(aten.matmul.default, x, columns) | call(aten.mm.default, x, columns)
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
