"""int8 linears on a CPU. All kernels quantize alike, and so give the same result. None keeps a copy of a weight."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_int64, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rewriter._torch.dispatch import outside_tracing
from rewriter._torch.operators import cpu_has_vnni, int_mm
from rewriter.ir.kernel import Kernel
from rewriter.ir.refusal import Missing, require
from rewriter.ops.quantized import padded_width, quantize, quantized_linear
from rewriter.platforms.cpu import amx, native_rows, toolchain
from rewriter.platforms.cpu.native import address, dense_rows, fields, in_huge_pages, launch, uses_vnni
from rewriter.platforms.cpu.operands import require_cpu_floats

CPP, AMX, ONEDNN = "cpp_int8", "amx_int8", "onednn_int8"
_SUMS_AT_ONCE = 1 << 22


class _QuantizeArgs(ctypes.Structure):
    _fields_ = fields(c_void_p, "x norm values scales") + fields(c_int64, "rows depth stride padded group threads")


class _Int8Args(ctypes.Structure):
    _fields_ = fields(c_void_p, "values scales weight bias out sums column_scales") + fields(
        c_int64, "rows columns depth padded weight_stride group gelu vnni threads"
    )


@torch.library.custom_op("rewriter::cpu_quantize", mutates_args=(), device_types="cpu")
def cpu_quantize(
    x: Tensor, norm: Sequence[Tensor | None], eps: float, rms: bool, group: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    values, scales = _quantized_like(x)
    rows, of_norm = x if norm else dense_rows(x.flatten(0, -2)), None
    if norm:
        modulation = [[x.new_zeros(x.size(-1)) if row is None else row] for row in norm[:2]]
        of_norm = native_rows.norm_arguments(x, None, [], None, *modulation, *norm[2:], eps, rms)
    addresses = rows.data_ptr(), of_norm and ctypes.addressof(of_norm), values.data_ptr(), scales.data_ptr()
    sizes = len(values), x.size(-1), rows.stride(0), values.size(1), group
    launch("quantize", x.dtype, _QuantizeArgs(*addresses, *sizes, torch.get_num_threads()))
    return values, scales


@cpu_quantize.register_fake
def _quantized_like(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    count, width = math.prod(x.shape[:-1]), padded_width(int(x.size(-1)))
    return x.new_empty((count, width), dtype=torch.int8), x.new_empty(count, dtype=torch.float32)


@torch.library.custom_op("rewriter::cpu_int8_linear", mutates_args=(), device_types="cpu")
def cpu_int8_linear(
    values: Tensor, scales: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool, group: int, library: str
) -> Tensor:
    out = in_huge_pages(weight.new_empty((len(values), len(weight))))
    if library != ONEDNN:
        _launch("linear_int8", library, values, scales, dense_rows(weight), bias, gelu, group, out)
        return out
    weight, columns = cpu_quantize(weight, [], 0.0, False, group, torch.int8)
    step = max(_SUMS_AT_ONCE // len(weight), 1024)
    for rows, row_scales, result in zip(*(each.split(step) for each in (values, scales, out)), strict=True):
        sums = int_mm(rows, weight.t())
        _launch("rescale", library, rows, row_scales, weight, bias, gelu, group, result, sums, columns)
    return out


@cpu_int8_linear.register_fake
def _(values: Tensor, scales: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return weight.new_empty((values.size(0), weight.size(0)))


def _launch(
    name: str,
    library: str,
    values: Tensor,
    scales: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gelu: bool,
    group: int,
    out: Tensor,
    *sums_and_scales: Tensor,
) -> None:
    bias = None if bias is None else bias.contiguous()
    addresses = map(address, (values, scales, weight, bias, out, *(sums_and_scales or (None, None))))
    sizes = len(out), *weight.shape, values.size(1), weight.stride(0), group
    launch(name, out.dtype, _Int8Args(*addresses, *sizes, gelu, uses_vnni(), torch.get_num_threads()), library == AMX)


def _check(library: str, x: Tensor, precision: torch.dtype) -> None:
    require(precision == torch.int8, "it takes only int8")
    require_cpu_floats(x)
    toolchain.library(x.dtype)
    if library == AMX:
        amx.library(x.dtype)
    if library == ONEDNN and not (torch.backends.mkldnn.enabled and cpu_has_vnni() and _sums_exactly()):
        raise Missing("PyTorch has no quick and exact int8 matmul here: it needs oneDNN and AVX-512 with VNNI")


def _kernels(name: str) -> list[Kernel]:
    def check_quantize(x: Tensor, dtype: torch.dtype, **_: Any) -> None:
        _check(name, x, dtype)

    def check(values: Tensor, weight: Tensor, dtype: torch.dtype, **_: Any) -> None:
        require(weight.dtype == dtype, "it reads the weight in the result's dtype")
        _check(name, weight, values.dtype)

    def run(values: Tensor, scales: Tensor, weight: Tensor, bias: Any, gelu: bool, group: int, **_: Any) -> Tensor:
        return cpu_int8_linear(values, scales, weight, bias, gelu, group, name)

    return [Kernel(name, quantize, cpu_quantize, check_quantize), Kernel(name, quantized_linear, run, check)]


KERNELS = [*_kernels(CPP), *_kernels(ONEDNN), *_kernels(AMX)]


@cache
def _sums_exactly() -> bool:
    """If oneDNN has been limited to older instructions, its sums saturate."""
    with outside_tracing():
        largest = torch.full((64, 256), 127, dtype=torch.int8, device="cpu")
        return bool((int_mm(largest, largest.t()) == 256 * 127**2).all())
