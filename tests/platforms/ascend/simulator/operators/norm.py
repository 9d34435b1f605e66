"""RMSNorm and adaptive LayerNorm."""

import torch
from torch import Tensor

from .. import CHIP
from .limits import require, require_between, require_dtype, require_float, require_not_empty, require_shape
from .registry import kernel


@kernel("npu::npu_rms_norm")
def rms_norm(input: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    require_float(input)
    require_between("the rank", input.dim(), 2, 8)
    if CHIP == "duo":
        require_dtype("gamma", gamma, input.dtype)
        require(input.shape[-1] * input.itemsize >= 32, "the last axis must span at least 32 bytes")
    else:
        require_dtype("gamma", gamma, input.dtype, torch.float32)
    y, rstd = _rms_norm(input.float(), gamma, epsilon)
    return y.to(input.dtype), rstd


@kernel("npu::npu_add_rms_norm")
def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    require_float(x1)
    require_between("the rank", x1.dim(), 1, 8)
    require_not_empty(x1)
    require_shape("x2", x2, x1.shape)
    require_dtype("x2", x2, x1.dtype)
    require_dtype("gamma", gamma, x1.dtype)
    total = x1.float() + x2.float()
    y, rstd = _rms_norm(total, gamma, epsilon)
    if CHIP == "duo":
        rstd.fill_(torch.nan)  # Meaningless on this chip, so any use of it should show.
    return y.to(x1.dtype), rstd, total.to(x1.dtype)


@kernel("mindiesd::adaln", chips=("a2", "a3"))
def adaln(
    x: Tensor, scale: Tensor, shift: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> Tensor:
    require_between("the rank", x.dim(), 2, 8)
    _check_affine(x, weight, bias, x.dtype)
    return _adaln(x, scale, shift, weight, bias, epsilon)[0]


@kernel("mindiesd::adaln_v2", chips=("a2", "a3", "a5"))
def adaln_v2(
    x: Tensor, scale: Tensor, shift: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    require(x.dim() == 3, f"the rank must be 3, not {x.dim()}")
    _check_affine(x, weight, bias, x.dtype, torch.float32)
    return _adaln(x, scale, shift, weight, bias, epsilon)


def _rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    require_between("gamma's rank", gamma.dim(), 1, x.dim())
    require_shape("gamma", gamma, x.shape[-gamma.dim() :])
    rstd = torch.rsqrt(x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon)
    return x * rstd * gamma.float(), rstd


def _check_affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, *dtypes: torch.dtype) -> None:
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            require_shape(name, parameter, x.shape[-1:])
            require_dtype(name, parameter, *dtypes)


def _adaln(
    x: Tensor, scale: Tensor, shift: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    require_float(x)
    require_not_empty(x)
    *batch, _, width = x.shape
    per_sample = (*batch, 1, width)
    for name, modulation in (("scale", scale), ("shift", shift)):
        require_shape(name, modulation, (*batch, width), per_sample)
        require_dtype(name, modulation, x.dtype)

    mean = x.float().mean(-1, keepdim=True)
    centred = x.float() - mean
    rstd = torch.rsqrt(centred.square().mean(-1, keepdim=True) + epsilon)
    y = centred * rstd
    if weight is not None:
        y = y * weight.float()
    if bias is not None:
        y = y + bias.float()
    y = y * (1 + scale.float().reshape(per_sample)) + shift.float().reshape(per_sample)
    return y.to(x.dtype), mean.to(x.dtype), rstd.to(x.dtype)
