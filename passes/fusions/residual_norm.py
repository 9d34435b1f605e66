"""A gated residual with the next modulated norm, and each of them with an edit model's choice of row by token."""

from typing import Any

from torch import Tensor

from rewriter import ops
from rewriter.extend import Anything, Exact, Fusion, Match, Pattern, aten, call
from rewriter.ops.fused import chosen_norm, chosen_residual, residual_norm


def _rows(name: str) -> Pattern:
    picked = call(aten.where.self, Exact("choice"), Exact(name), Exact(f"other_{name}"))
    return picked | Exact(name)


def _bound(m: Match, name: str) -> list[Tensor]:
    return [rows for rows in (getattr(m, name), getattr(m, f"other_{name}")) if rows is not None]


def _norm_of(x: Pattern) -> Pattern:
    return call(ops.modulated_norm, x, _rows("scale"), _rows("shift"), *map(Anything, ("weight", "bias", "eps", "rms")))


def _norm_arguments(m: Match) -> tuple[Any, ...]:
    return _bound(m, "scale"), _bound(m, "shift"), m.weight, m.bias, m.eps, m.rms


residual = call(ops.gated_residual, Exact("x"), _rows("gate"), Exact("y"))


class ResidualNorm(Fusion):
    op = residual_norm
    pattern = _norm_of(residual.named("total"))
    also_replaces = ("total",)

    def resembles(self, m: Match) -> bool:
        return m.x.dtype == m.total.dtype == m.out.dtype

    def arguments(self, m: Match) -> tuple[Any, ...]:
        return m.x, m.choice, _bound(m, "gate"), m.y, *_norm_arguments(m)


class ChosenNorm(Fusion):
    op = chosen_norm
    pattern = _norm_of(Exact("x"))

    def resembles(self, m: Match) -> bool:
        return "choice" in m and m.x.dtype == m.out.dtype

    def arguments(self, m: Match) -> tuple[Any, ...]:
        return m.x, m.choice, *_norm_arguments(m)


class ChosenResidual(Fusion):
    op = chosen_residual
    pattern = residual

    def resembles(self, m: Match) -> bool:
        return "choice" in m and m.x.dtype == m.out.dtype

    def arguments(self, m: Match) -> tuple[Any, ...]:
        return m.x, m.choice, _bound(m, "gate"), m.y
