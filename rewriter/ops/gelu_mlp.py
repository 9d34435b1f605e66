"""An MLP with tanh GELU."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from rewriter.ops.op import Op
from rewriter.ops.samples import Draw, Sample


@Op
def gelu_mlp(
    x: Tensor, up: Tensor | None, up_bias: Tensor | None, down: Tensor | None, down_bias: Tensor | None
) -> Tensor:
    """Linear, tanh GELU, linear. Weights are `[out, in]`. A linear without one is left out, as under LoRA."""
    return between_linears(partial(F.gelu, approximate="tanh"), x, up, up_bias, down, down_bias)


def between_linears(
    activation: Callable[[Tensor], Tensor], x: Tensor, up: Any, up_bias: Any, down: Any, down_bias: Any
) -> Tensor:
    hidden = activation(x if up is None else F.linear(x, up, up_bias))
    return hidden if down is None else F.linear(hidden, down, down_bias)


@gelu_mlp.register_samples
def _(draw: Draw) -> Iterator[Sample]:
    width, hidden = draw.width, 2 * draw.width
    yield Sample((draw.rows(), draw.weight(hidden, width), draw(hidden), draw.weight(width, hidden), draw(width)))


@gelu_mlp.register_flops
def _(x: Tensor, up: Tensor | None, down: Tensor | None, **_: Any) -> int:
    return 2 * math.prod(x.shape[:-1]) * sum(weight.numel() for weight in (up, down) if weight is not None)
