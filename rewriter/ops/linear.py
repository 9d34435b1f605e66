"""A linear layer."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rewriter.ops.op import AtenOp
from rewriter.ops.samples import Draw, Sample


@partial(AtenOp, torch.ops.aten.linear.default)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`. The weight is `[out, in]`."""
    return F.linear(x, weight, bias)


@linear.register_samples
def _(draw: Draw) -> Iterator[Sample]:
    yield Sample((draw.rows(), draw.weight(2 * draw.width, draw.width), draw(2 * draw.width)))


@linear.register_flops
def _(x: Tensor, weight: Tensor, **_: Any) -> int:
    return 2 * math.prod(x.shape[:-1]) * weight.numel()
