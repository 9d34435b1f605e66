"""8-bit linears on a GPU: cuBLASLt's int8 matmul, and PyTorch's fp8 matmul with a scale for each row."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rewriter._torch.operators import int_mm, scaled_mm
from rewriter.ir.kernel import Kernel, TimedKernel
from rewriter.ir.nodes import dtype_name
from rewriter.ir.refusal import require
from rewriter.ops.quantized import (
    by_rows,
    format_of,
    padded,
    quantize,
    quantized_linear,
    quantized_weight,
    rescaled,
    rotated,
    scaled,
)
from rewriter.platforms.gpu import operands

_CAPABILITIES = {torch.int8: (8, 0), torch.float8_e4m3fn: (8, 9)}
_MULTIPLES = {torch.int8: 8, torch.float8_e4m3fn: 16}  # of output channels


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """A block's own backend cannot see behind a switch, so the steps around the matmul are compiled apart."""
    compiled = cache(lambda: torch.compile(function, dynamic=True))

    def run(*args: Any) -> Any:
        return compiled()(*args)

    schema = torch.library.infer_schema(function, mutates_args=())
    operator = torch.library.custom_op(f"rewriter::gpu_{function.__name__}", run, mutates_args=(), schema=schema)
    operator.register_fake(function)
    return operator


_SCALED, _RESCALED = _compiled(scaled), _compiled(rescaled)


def kernels(may_compile: bool) -> list[Kernel]:
    forms: dict[str, Any] = {"_fused": (_SCALED, _RESCALED)} if may_compile else {}
    found = []
    for suffix, (scale, rescale) in {**forms, "": (scaled, rescaled)}.items():
        for name, dtype in [(f"int_mm{suffix}", torch.int8), (f"scaled_mm{suffix}", torch.float8_e4m3fn)]:
            found.append(Kernel(name, quantize, partial(_quantize, scale), partial(_check_quantize, dtype)))
            found.append(
                Kernel(name, quantized_linear, partial(_multiply, rescale, False), partial(_check_multiply, dtype))
            )
    fast = partial(_multiply, rescaled, True), partial(_check_multiply, torch.float8_e4m3fn)
    return [*found, TimedKernel("scaled_mm_fast_accum", quantized_linear, *fast)]


def _check(own: torch.dtype, given: torch.dtype, x: Tensor) -> None:
    require(given == own, f"it takes only {dtype_name(own)}")
    require(operands.is_gpu(x.device), "the tensors are not on a GPU")
    operands.require_capability(x.device, _CAPABILITIES[own])
    require(own == torch.int8 or not torch.version.hip, "most AMD GPUs have another fp8 format")


def _check_quantize(own: torch.dtype, x: Tensor, norm: Sequence[Any], dtype: torch.dtype, **_: Any) -> None:
    _check(own, dtype, x)
    require(not norm, "it takes no norm")


def _check_multiply(
    own: torch.dtype, values: Tensor, scales: Tensor, weight: Tensor, dtype: torch.dtype, **_: Any
) -> None:
    _check(own, format_of(values, scales), values)
    require(weight.size(0) % _MULTIPLES[own] == 0, f"the number of output channels is no multiple of {_MULTIPLES[own]}")
    # Only some builds of cuBLAS give fp32, on one architecture and with no bias.
    is_given = dtype == torch.bfloat16 or (dtype == torch.float16 and torch.__version__ >= "2.10")
    require(own == torch.int8 or is_given, f"with a scale for each row, this torch gives no {dtype_name(dtype)}")


def _quantize(scale: Callable[..., Any], x: Tensor, group: int, dtype: torch.dtype, **_: Any) -> tuple[Tensor, Tensor]:
    # The rotation is in x's dtype, on the tensor cores.
    return by_rows(lambda rows: scale(rotated(padded(rows), group), dtype), x.size(-1), x.flatten(0, -2))


def _multiply(
    rescale: Callable[..., Tensor],
    is_fast: bool,
    values: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor | None,
    bias: Tensor | None,
    gelu: bool,
    group: int,
    dtype: torch.dtype,
) -> Tensor:
    weight, columns = quantized_weight(weight, weight_scales, group, values.dtype)

    def in_int8(values: Tensor, scales: Tensor) -> Tensor:
        return rescale(int_mm(values, weight.t()), scales, columns, bias, gelu, dtype)

    if values.dtype == torch.int8:
        return by_rows(in_int8, weight.size(0), values, scales)
    bias = None if bias is None else bias.contiguous()
    y = scaled_mm(values, weight.t(), scales.view(-1, 1), columns.view(1, -1), bias=bias, dtype=dtype, fast=is_fast)
    y = y.clamp(-65504, 65504) if dtype == torch.float16 else y  # as in the plain form
    return F.gelu(y, approximate="tanh") if gelu else y
