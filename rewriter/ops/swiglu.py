"""A gated activation: SwiGLU or GEGLU."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from rewriter.ops.op import Op
from rewriter.ops.samples import Draw, Sample

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


@Op
def swiglu(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`activation(gate) * up`, with "silu", "gelu" or "gelu_tanh"."""
    return ACTIVATIONS[activation](gate) * up


@swiglu.register_samples
def _(draw: Draw) -> Iterator[Sample]:
    yield Sample((draw.rows(),), function=lambda both: swiglu(*both.chunk(2, -1), "silu"))


@swiglu.register_flops
def _(gate: Tensor, **_: Any) -> int:
    return 5 * gate.numel()
