"""int8 and MXFP8 quantization and matmuls."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import CHIP
from .activation import _gelu
from .limits import require, require_between, require_dtype, require_not_empty, require_shape
from .registry import kernel

_CHIPS, _WITH_FUSED_FORMS, _HALVES = ("a2", "a3", "a5"), ("a2", "a3"), (torch.float16, torch.bfloat16)
_E4M3, _E8M0 = (24, 292), 293  # the codes of dtypes: torch's, and from 256 on torch_npu's own
_BLOCK = 32


@kernel("npu::npu_dynamic_quant", chips=_CHIPS)
def dynamic_quant(input: Tensor) -> tuple[Tensor, Tensor]:
    require_dtype("the input", input, *_HALVES)
    require_between("the rank", input.dim(), 2, 8)
    require_not_empty(input)
    return _by_token(input.float())


@kernel("npu::npu_rotate_quant", chips=_WITH_FUSED_FORMS)
def rotate_quant(x: Tensor, rotation: Tensor, dst_dtype: int) -> tuple[Tensor, Tensor]:
    size = len(rotation)
    require_dtype("x", x, *_HALVES)
    require_dtype("the rotation", rotation, x.dtype)
    require(x.dim() == 2 and dst_dtype == 1, "x must be a matrix, and the result int8")  # the code of torch.int8
    require_shape("the rotation", rotation, (size, size))
    require_between("the rotation's size", size, 16, 1024)
    require_between("the width", x.size(1), 128, 16000)
    require(x.size(1) % size == 0 and x.size(1) % 8 == 0, "the width must be a multiple of 8 and of the rotation's")
    return _by_token((x.float().unflatten(1, (-1, size)) @ rotation.float()).flatten(1).to(x.dtype).float())


@kernel("npu::npu_dynamic_mx_quant", chips=("a5",))
def dynamic_mx_quant(input: Tensor, dst_type: int, scale_alg: int) -> tuple[Tensor, Tensor]:
    require_dtype("the input", input, *_HALVES)
    require_between("the rank", input.dim(), 1, 7)
    require(dst_type in _E4M3, "only e4m3 is simulated, and the default is fp4")
    require_between("scale_alg", scale_alg, 0, 1)
    width = input.size(-1)
    blocks = F.pad(input.double(), (0, -width % (2 * _BLOCK))).unflatten(-1, (-1, _BLOCK))
    largest = blocks.abs().amax(-1)
    exponents = ((largest / 448).log2().ceil() if scale_alg else largest.log2().floor() - 8).clamp(-127, 128)
    values = (blocks / 2 ** exponents[..., None]).clamp(-448, 448).flatten(-2)[..., :width]
    return values.to(torch.float8_e4m3fn), (exponents + 127).to(torch.uint8).unflatten(-1, (-1, 2))


@kernel("npu::npu_quant_matmul", chips=_CHIPS)
def quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    pertoken_scale: Tensor,
    bias: Tensor | None,
    output_dtype: int,
    scale_dtype: int | None,
    pertoken_scale_dtype: int | None,
    group_sizes: list[int] | None,
) -> Tensor:
    dtype = {5: torch.float16, 15: torch.bfloat16}.get(output_dtype)  # by torch's codes
    require(dtype, "with a scale for each token, the result must be float16 or bfloat16")
    if x1.dtype == torch.int8:
        require(not (scale_dtype or pertoken_scale_dtype or group_sizes), "int8 has no scales by block")
        return _product(x1, x2, pertoken_scale, scale, bias, dtype).to(dtype)
    require(CHIP == "a5", "this chip has no fp8")
    require(scale_dtype == pertoken_scale_dtype == _E8M0, "both scales' dtypes must be given as e8m0")
    require(group_sizes == [1, 1, _BLOCK], "MX needs group_sizes=[1, 1, 32]")
    require(x1.is_contiguous() and x2.T.is_contiguous(), "the weight must be a transposed view, and x must not")
    product = _from_mx("x", x1, pertoken_scale) @ _from_mx("the weight", x2.T, scale.transpose(0, 1)).T
    if bias is not None:
        require_dtype("the bias", bias, torch.float32)
        require_shape("the bias", bias, x2.shape[1:])
    return (product if bias is None else product + bias).to(dtype)


@kernel("npu::npu_quant_matmul_gelu", chips=_WITH_FUSED_FORMS)
def quant_matmul_gelu(
    x1: Tensor, x2: Tensor, x1_scale: Tensor, x2_scale: Tensor, bias: Tensor | None, approximate: str
) -> Tensor:
    require(approximate in ("gelu_tanh", "gelu_erf"), f"there is no {approximate!r}")
    dtype = torch.bfloat16 if torch.bfloat16 in (x2_scale.dtype, getattr(bias, "dtype", None)) else torch.float16
    return _gelu(_product(x1, x2, x1_scale, x2_scale, bias, dtype), use_tanh=approximate == "gelu_tanh").to(dtype)


def _from_mx(what: str, values: Tensor, scales: Tensor) -> Tensor:
    rows, width = values.shape
    require_dtype(what, values, torch.float8_e4m3fn)
    require_dtype(f"the scale of {what}", scales, torch.uint8)
    require_shape(f"the scale of {what}", scales, (rows, -(-width // (2 * _BLOCK)), 2))
    require(scales.is_contiguous(), f"the scale of {what} must be transposed exactly if its tensor is")
    return values.double() * 2 ** (scales.flatten(1).double() - 127).repeat_interleave(_BLOCK, 1)[:, :width]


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
