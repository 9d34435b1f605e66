"""A residual add with a gate."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rewriter.ops.op import Op
from rewriter.ops.samples import Draw, Sample


@Op
def gated_residual(x: Tensor, gate: Tensor, y: Tensor) -> Tensor:
    """`x + gate * y`. The gate broadcasts to x and y, which have one shape."""
    return torch.addcmul(x, gate, y)


@gated_residual.register_samples
def _(draw: Draw) -> Iterator[Sample]:
    yield Sample((draw.rows(), draw.rows(1), draw.rows()))


@gated_residual.register_flops
def _(x: Tensor, **_: Any) -> int:
    return 2 * x.numel()
