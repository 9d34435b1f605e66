"""int8 linears on Ascend: one launch quantizes an input, and one multiplies, rescales and applies GELU."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rewriter.ir.kernel import Kernel
from rewriter.ir.refusal import require
from rewriter.ops.quantized import padded, quantize, quantized_linear, quantized_weight, rotated, rotation
from rewriter.platforms.ascend import vendor
from rewriter.platforms.ascend.chip import Chip
from rewriter.platforms.ascend.vendor import torch_npu

_NAME = "npu_quant_matmul"


def kernels(chip: Chip) -> list[Kernel]:
    return [
        Kernel(_NAME, quantize, partial(_quantize, chip), partial(_check_quantize, chip)),
        Kernel(_NAME, quantized_linear, _multiply, partial(_check_multiply, chip)),
    ]


def _check(chip: Chip, x: Tensor, precision: torch.dtype) -> None:
    require(precision == torch.int8, "it takes only int8")
    require(chip.on_paper or x.device.type == "npu", "the tensors are not on an NPU")
    chip.require_floats(x)
    require(x.dtype != torch.float32, "it takes no float32")
    require(chip.limits.scales_by_token, f"{chip} has no int8 matmul with a scale for each token")


def _check_quantize(chip: Chip, x: Tensor, norm: Sequence[Any], dtype: torch.dtype, **_: Any) -> None:
    _check(chip, x, dtype)
    require(not norm, "it takes no norm")
    chip.require_operator("npu_dynamic_quant")


def _check_multiply(chip: Chip, values: Tensor, weight: Tensor, dtype: torch.dtype, **_: Any) -> None:
    _check(chip, values.new_empty(1, dtype=dtype), values.dtype)
    require(max(weight.shape) <= chip.limits.quant_matmul_width, "the weight is too wide")
    chip.require_operator(_NAME)


def _quantize(chip: Chip, x: Tensor, group: int, **_: Any) -> tuple[Tensor, Tensor]:
    rows = padded(x.flatten(0, -2))
    fits = group > 1 and int(rows.size(1)) in chip.limits.rotate_quant_widths
    if fits and vendor.operator("npu_rotate_quant").available:
        return torch_npu().npu_rotate_quant(rows, rotation(group, rows), dst_dtype=torch.int8)
    return torch_npu().npu_dynamic_quant(rotated(rows, group))


def _multiply(
    values: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor | None,
    bias: Tensor | None,
    gelu: bool,
    group: int,
    dtype: torch.dtype,
) -> Tensor:
    npu, (weight, columns) = torch_npu(), quantized_weight(weight, weight_scales, group, torch.int8)
    gives_the_dtype = bias is not None or dtype == torch.float16  # only a bf16 bias or scale makes the result bf16
    if gelu and gives_the_dtype and vendor.operator("npu_quant_matmul_gelu").available:
        return npu.npu_quant_matmul_gelu(values, weight.t(), scales, columns, bias=bias, approximate="gelu_tanh")
    y = npu.npu_quant_matmul(values, weight.t(), columns, pertoken_scale=scales, bias=bias, output_dtype=dtype)
    return npu.npu_gelu(y, approximate="tanh") if gelu else y
