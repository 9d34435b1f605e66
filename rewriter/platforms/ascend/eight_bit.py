"""8-bit linears on Ascend, in int8 or MXFP8. At best one launch quantizes an input, and one does all the rest."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rewriter.ir.kernel import Kernel
from rewriter.ir.refusal import require
from rewriter.ops.quantized import (
    MX_BLOCK,
    MXFP8,
    format_of,
    padded,
    quantize,
    quantized_linear,
    quantized_weight,
    rotated,
    rotation,
)
from rewriter.platforms.ascend import cann
from rewriter.platforms.ascend.chip import Chip
from rewriter.platforms.ascend.vendor import torch_npu

_NAME = "npu_quant_matmul"
_ROUND_UP = 1  # a `scale_alg`; the default cuts the largest values off


def kernels(chip: Chip) -> list[Kernel]:
    return [
        Kernel(_NAME, quantize, partial(_quantize, chip), partial(_check_quantize, chip)),
        Kernel(_NAME, quantized_linear, partial(_multiply, chip), partial(_check_multiply, chip)),
    ]


def _check(chip: Chip, x: Tensor, form: torch.dtype) -> None:
    require(chip.on_paper or x.device.type == "npu", "the tensors are not on an NPU")
    chip.require_floats(x)
    require(x.dtype != torch.float32, "it takes no float32")
    if form == torch.int8:
        require(chip.limits.scales_by_token, f"{chip} has no int8 matmul with a scale for each token")
    else:
        require("npu_dynamic_mx_quant" not in chip.limits.lacks, f"{chip} has no fp8")
        chip.require_operator("npu_dynamic_mx_quant")
        require(form == MXFP8, "it takes fp8 only as MXFP8")


def _check_quantize(chip: Chip, x: Tensor, norm: Sequence[Any], dtype: torch.dtype, **_: Any) -> None:
    _check(chip, x, dtype)
    require(not norm, "it takes no norm")
    chip.require_operator("npu_dynamic_quant")


def _check_multiply(chip: Chip, values: Tensor, scales: Tensor, weight: Tensor, dtype: torch.dtype, **_: Any) -> None:
    _check(chip, values.new_empty(1, dtype=dtype), format_of(values, scales))
    require(max(weight.shape) <= chip.limits.quant_matmul_width, "the weight is too wide")
    chip.require_operator(_NAME)


def _has(chip: Chip, fused_form: str) -> bool:
    """It is asked as the kernel runs, so compiled code serves under any CANN."""
    return fused_form not in chip.limits.lacks and cann.fused_form(fused_form).available


def _quantize(chip: Chip, x: Tensor, group: int, dtype: torch.dtype, **_: Any) -> tuple[Tensor, Tensor]:
    npu, rows = torch_npu(), padded(x.flatten(0, -2))
    if dtype == MXFP8:
        return npu.npu_dynamic_mx_quant(rotated(rows, group), dst_type=torch.float8_e4m3fn, scale_alg=_ROUND_UP)
    if group > 1 and int(rows.size(1)) in chip.limits.rotate_quant_widths and _has(chip, "npu_rotate_quant"):
        return npu.npu_rotate_quant(rows, rotation(group, rows), dst_dtype=torch.int8)
    return npu.npu_dynamic_quant(rotated(rows, group))


def _multiply(
    chip: Chip,
    values: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor | None,
    bias: Tensor | None,
    gelu: bool,
    group: int,
    dtype: torch.dtype,
) -> Tensor:
    npu, form, of_mx = torch_npu(), format_of(values, scales), {}
    weight, columns = quantized_weight(weight, weight_scales, group, form)
    gives_the_dtype = bias is not None or dtype == torch.float16  # only a bf16 bias or scale makes the result bf16
    if form == MXFP8:
        columns, bias, e8m0 = columns.transpose(0, 1), None if bias is None else bias.float(), npu.float8_e8m0fnu
        of_mx = {"scale_dtype": e8m0, "pertoken_scale_dtype": e8m0, "group_sizes": [1, 1, MX_BLOCK]}
    elif gelu and gives_the_dtype and _has(chip, "npu_quant_matmul_gelu"):
        return npu.npu_quant_matmul_gelu(values, weight.t(), scales, columns, bias=bias, approximate="gelu_tanh")
    y = npu.npu_quant_matmul(values, weight.t(), columns, pertoken_scale=scales, bias=bias, output_dtype=dtype, **of_mx)
    return npu.npu_gelu(y, approximate="tanh") if gelu else y
