"""int8 linears on Ascend: one launch quantizes an input, and one multiplies, rescales and applies GELU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rewriter.ir.refusal import require
from rewriter.lossy.arithmetic import Multiplier, Norm, Quantized, padded, rotated, rotation
from rewriter.plan.precision import INT8
from rewriter.platforms.ascend import vendor
from rewriter.platforms.ascend.chip import Chip
from rewriter.platforms.ascend.vendor import torch_npu


class QuantMatmul(Multiplier):
    name = "npu_quant_matmul"

    def __init__(self, chip: Chip) -> None:
        super().__init__(INT8)
        self._chip = chip

    def check(self, x: Tensor, weight: Tensor) -> None:
        require(x.device.type == "npu", "the tensors are not on an NPU")
        self._chip.require_floats(x.detach())
        require(x.dtype != torch.float32, "it takes no float32")
        require(self._chip.limits.scales_by_token, f"{self._chip} has no int8 matmul with a scale for each token")
        require(max(weight.shape) <= self._chip.limits.quant_matmul_width, "the weight is too wide")
        self._chip.require_operator("npu_dynamic_quant")
        self._chip.require_operator(self.name)

    def quantize(self, x: Tensor, norm: Norm | None, group: int) -> Quantized:
        rows = padded(self.normed(x, norm).flatten(0, -2))
        fits = group > 1 and rows.size(1) in self._chip.limits.rotate_quant_widths
        if fits and vendor.operator("npu_rotate_quant").available:
            matrix = rotation(group, rows.dtype, rows.device)
            values, scales = torch_npu().npu_rotate_quant(rows, matrix, dst_dtype=torch.int8)
        else:
            values, scales = torch_npu().npu_dynamic_quant(rotated(rows, group))
        return Quantized(values, scales, group)

    def multiply(
        self, x: Quantized, weight: Sequence[Tensor], bias: Tensor | None, gelu: bool, dtype: torch.dtype
    ) -> Tensor:
        values, scales = weight
        gives_the_dtype = bias is not None or dtype == torch.float16  # only a bf16 bias or scale makes the result bf16
        if gelu and gives_the_dtype and vendor.operator("npu_quant_matmul_gelu").available:
            operands = x.values, values.t(), x.scales, scales
            return torch_npu().npu_quant_matmul_gelu(*operands, bias=bias, approximate="gelu_tanh")
        y = torch_npu().npu_quant_matmul(
            x.values, values.t(), scales, pertoken_scale=x.scales, bias=bias, output_dtype=dtype
        )
        return torch_npu().npu_gelu(y, approximate="tanh") if gelu else y
