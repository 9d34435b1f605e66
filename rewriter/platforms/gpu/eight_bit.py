"""8-bit linears on a GPU: cuBLASLt's int8 matmul, and PyTorch's fp8 matmul with a scale for each row."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rewriter._torch.operators import int_mm, scaled_mm
from rewriter.ir.nodes import dtype_name
from rewriter.ir.refusal import require
from rewriter.lossy.arithmetic import Multiplier, Norm, Quantized, padded, rescaled, rotated, scaled
from rewriter.plan.precision import INT8
from rewriter.platforms.gpu import operands


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


class _OnAGpu(Multiplier):
    """The block's own compiler cannot see inside the switch. So the steps around the matmul may be compiled apart."""

    def __init__(self, precision: str, is_fused: bool) -> None:
        super().__init__(precision)
        self.name += "_fused" * is_fused
        self._form: Callable[[Any], Any] = _compiled if is_fused else lambda function: function

    def _check(self, x: Tensor, weight: Tensor, capability: tuple[int, int], multiple: int) -> None:
        require(operands.is_gpu(x.device), "the tensors are not on a GPU")
        operands.require_capability(x.device, capability)
        require(len(weight) % multiple == 0, f"the number of output channels is no multiple of {multiple}")

    def quantize(self, x: Tensor, norm: Norm | None, group: int) -> Quantized:
        rows = rotated(padded(self.normed(x, norm).flatten(0, -2)), group)  # in x's dtype, on the tensor cores
        values, scales = self._form(scaled)(rows, self.dtype)
        return Quantized(values, scales, group)


class IntMM(_OnAGpu):
    name = "int_mm"

    def check(self, x: Tensor, weight: Tensor) -> None:
        self._check(x, weight, (8, 0), 8)

    def multiply(
        self, x: Quantized, weight: Sequence[Tensor], bias: Tensor | None, gelu: bool, dtype: torch.dtype
    ) -> Tensor:
        values, scales = weight
        return self._form(rescaled)(int_mm(x.values, values.t()), x.scales, scales, bias, gelu, dtype)


class ScaledMM(_OnAGpu):
    name = "scaled_mm"

    def check(self, x: Tensor, weight: Tensor) -> None:
        self._check(x, weight, (8, 9), 16)
        require(not torch.version.hip, "most AMD GPUs have another fp8 format")
        require(x.dtype == torch.bfloat16, f"with a scale for each row it gives no {dtype_name(x.dtype)}")

    def multiply(
        self, x: Quantized, weight: Sequence[Tensor], bias: Tensor | None, gelu: bool, dtype: torch.dtype
    ) -> Tensor:
        values, scales = weight
        bias = None if bias is None else bias.contiguous()
        y = scaled_mm(x.values, values.t(), x.scales.view(-1, 1), scales.view(1, -1), bias=bias, dtype=dtype)
        return F.gelu(y, approximate="tanh") if gelu else y


def multipliers(precision: str, may_compile: bool) -> list[Multiplier]:
    kind = IntMM if precision == INT8 else ScaledMM
    return [kind(precision, is_fused) for is_fused in (True, False) if may_compile or not is_fused]
