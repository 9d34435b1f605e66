"""A gated residual whose gate is chosen for each token."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rewriter import ops
from rewriter.ops.op import Op
from rewriter.ops.samples import Draw, Sample


def chosen(choice: Tensor | None, rows: Sequence[Tensor]) -> Tensor:
    """A modulation operand is a list: one tensor, or the two that `choice` picks between for each token."""
    return rows[0] if choice is None or len(rows) == 1 else torch.where(choice, rows[0], rows[1])


@Op
def chosen_residual(x: Tensor, choice: Tensor | None, gate: Sequence[Tensor], y: Tensor) -> Tensor:
    """`gated_residual`, rounded to x's dtype."""
    return ops.gated_residual(x, chosen(choice, gate), y).to(x.dtype)


@chosen_residual.register_samples
def _(draw: Draw) -> Iterator[Sample]:
    yield Sample((draw.rows(), draw.choice(), draw.two_rows(), draw.rows()))


@chosen_residual.register_flops
def _(x: Tensor, **_: Any) -> int:
    return ops.gated_residual.flops(x=x)
