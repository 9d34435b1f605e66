"""GELU and the gated activations."""

import math

import torch
from torch import Tensor

from .limits import require, require_between, require_float, require_not_empty
from .registry import kernel


@kernel("npu::npu_gelu")
def gelu(input: Tensor, approximate: str) -> Tensor:
    require_float(input)
    require_between("the rank", input.dim(), 0, 8)
    require(approximate in ("none", "tanh"), f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return _gelu(input.float(), use_tanh=approximate == "tanh").to(input.dtype)


@kernel("npu::npu_fast_gelu")
def fast_gelu(input: Tensor) -> Tensor:
    require_float(input)
    require_between("the rank", input.dim(), 0, 8)
    # Duo is documented with a form in |x|, taken here as an overflow-safe spelling of the same function.
    x = input.float()
    return (x / (1 + torch.exp(-1.702 * x))).to(input.dtype)


@kernel("npu::npu_geglu")
def geglu(input: Tensor, dim: int, approximate: int, activate_left: bool) -> tuple[Tensor, Tensor]:
    require(approximate in (0, 1), f"approximate must be 0 (erf) or 1 (tanh), not {approximate}")
    left, right = _halves(input, dim)
    gate, linear = (left, right) if activate_left else (right, left)
    activated = _gelu(gate, use_tanh=approximate == 1)
    return (linear * activated).to(input.dtype), activated.to(input.dtype)


# torch_npu documents it for the A2 alone, and CANN for all three.
@kernel("npu::npu_swiglu", chips=("a2", "a3", "a5"))
def swiglu(input: Tensor, dim: int) -> Tensor:
    require_not_empty(input)
    require(input.is_contiguous(), "the input must be contiguous")
    gate, linear = _halves(input, dim)
    return (gate * torch.sigmoid(gate) * linear).to(input.dtype)


def _gelu(x: Tensor, *, use_tanh: bool) -> Tensor:
    if use_tanh:
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


def _halves(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    require_float(x)
    require_between("the rank", x.dim(), 1, 8)
    require_between("dim", dim, -x.dim(), x.dim() - 1)
    require(x.shape[dim] % 2 == 0, f"the axis to split must have an even length, not {x.shape[dim]}")
    return x.float().chunk(2, dim)
