"""int8 quantization and matmuls."""

import torch
from torch import Tensor

from .activation import _gelu
from .limits import require, require_between, require_dtype, require_not_empty, require_shape
from .registry import kernel

_CHIPS, _HALVES = ("a2", "a3"), (torch.float16, torch.bfloat16)


@kernel("npu::npu_dynamic_quant", chips=_CHIPS)
def dynamic_quant(input: Tensor) -> tuple[Tensor, Tensor]:
    require_dtype("the input", input, *_HALVES)
    require_between("the rank", input.dim(), 2, 8)
    require_not_empty(input)
    return _by_token(input.float())


@kernel("npu::npu_rotate_quant", chips=_CHIPS)
def rotate_quant(x: Tensor, rotation: Tensor, dst_dtype: int) -> tuple[Tensor, Tensor]:
    size = len(rotation)
    require_dtype("x", x, *_HALVES)
    require_dtype("the rotation", rotation, x.dtype)
    require(x.dim() == 2 and dst_dtype == 1, "x must be a matrix, and the result int8")  # the code of torch.int8
    require_shape("the rotation", rotation, (size, size))
    require_between("the rotation's size", size, 16, 1024)
    require_between("the width", x.size(1), 128, 16000)
    require(x.size(1) % size == 0 and x.size(1) % 8 == 0, "the width must be a multiple of 8 and of the rotation's")
    return _by_token((x.float().unflatten(1, (-1, size)) @ rotation.float()).flatten(1))


@kernel("npu::npu_quant_matmul", chips=_CHIPS)
def quant_matmul(
    x1: Tensor, x2: Tensor, scale: Tensor, pertoken_scale: Tensor, bias: Tensor | None, output_dtype: int
) -> Tensor:
    dtype = {5: torch.float16, 15: torch.bfloat16}.get(output_dtype)  # by torch's codes
    require(dtype, "with a scale for each token, the result must be float16 or bfloat16")
    return _product(x1, x2, pertoken_scale, scale, bias, dtype).to(dtype)


@kernel("npu::npu_quant_matmul_gelu", chips=_CHIPS)
def quant_matmul_gelu(
    x1: Tensor, x2: Tensor, x1_scale: Tensor, x2_scale: Tensor, bias: Tensor | None, approximate: str
) -> Tensor:
    require(approximate in ("gelu_tanh", "gelu_erf"), f"there is no {approximate!r}")
    dtype = torch.bfloat16 if torch.bfloat16 in (x2_scale.dtype, getattr(bias, "dtype", None)) else torch.float16
    return _gelu(_product(x1, x2, x1_scale, x2_scale, bias, dtype), use_tanh=approximate == "gelu_tanh").to(dtype)


def _by_token(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1) / 127
    return (x / scale[..., None]).nan_to_num(0).round().to(torch.int8), scale


def _product(
    x: Tensor, weight: Tensor, rows: Tensor, columns: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    require(x.dtype == weight.dtype == torch.int8 and x.dim() == weight.dim() == 2, "it takes int8 matrices")
    require(x.size(1) == weight.size(0), "the weight must be [in, out]")
    require(max(x.size(1), *weight.shape) <= 65535, "a last axis is longer than 65,535")
    require_dtype("the tokens' scale", rows, torch.float32)
    require_shape("the tokens' scale", rows, x.shape[:1])
    require_dtype("the channels' scale", columns, torch.float32, *[torch.bfloat16] * (dtype == torch.bfloat16))
    require_shape("the channels' scale", columns, weight.shape[1:])
    product = (x.double() @ weight.double()).float() * columns.float() * rows[:, None]
    if bias is None:
        return product
    require_dtype("the bias", bias, dtype, torch.float32)
    require_shape("the bias", bias, weight.shape[1:])
    return product + bias.float()
