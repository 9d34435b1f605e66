"""int8 linears on a CPU. Both kernels quantize alike, and so give the same result. Neither keeps a copy of a weight."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int64, c_void_p
from functools import cache

import torch
from torch import Tensor

from rewriter._torch.operators import cpu_has_vnni, int_mm
from rewriter.ir.refusal import Missing, require
from rewriter.lossy.arithmetic import Multiplier, Norm, Quantized, padded_width
from rewriter.platforms.cpu import native_rows, toolchain
from rewriter.platforms.cpu.native import address, dense_rows, fields, in_huge_pages, launch

_SUMS_AT_ONCE = 1 << 22


class _QuantizeArgs(ctypes.Structure):
    _fields_ = fields(c_void_p, "x norm values scales") + fields(c_int64, "rows depth stride padded group threads")


class _Int8Args(ctypes.Structure):
    _fields_ = fields(c_void_p, "values scales weight bias out sums column_scales") + fields(
        c_int64, "rows columns depth padded weight_stride group gelu vnni threads"
    )


def _as_modulated(x: Tensor, norm: Norm) -> tuple[object, ...]:
    """The arguments of the C++ norm after x."""
    rows = [[x.new_zeros(x.size(-1)) if row is None else row] for row in norm[:2]]
    return None, [], None, *rows, *norm[2:]


class CppInt8(Multiplier):
    name = "cpp_int8"
    joins_norms = True

    def check(self, x: Tensor, weight: Tensor) -> None:
        require(x.is_cpu, "the tensors are not on the CPU")
        toolchain.library(x.dtype)

    def normed(self, x: Tensor, norm: Norm | None) -> Tensor:
        if norm is None or not x.is_cpu or not x.numel() or not toolchain.has_library(x.dtype):
            return super().normed(x, norm)
        return native_rows.residual_norm(x, *_as_modulated(x, norm))[0]  # type: ignore[arg-type]

    def quantize(self, x: Tensor, norm: Norm | None, group: int) -> Quantized:
        count, width = x.shape[:-1].numel(), x.size(-1)
        values = x.new_empty((count, padded_width(width)), dtype=torch.int8)
        scales, rows = x.new_empty(count, dtype=torch.float32), x if norm else dense_rows(x.flatten(0, -2))
        of_norm = native_rows.norm_arguments(x, *_as_modulated(x, norm)) if norm else None
        args = _QuantizeArgs(
            *(rows.data_ptr(), of_norm and ctypes.addressof(of_norm), values.data_ptr(), scales.data_ptr()),
            *(count, width, rows.stride(0), values.size(1), group, torch.get_num_threads()),
        )
        launch("quantize", x.dtype, args)
        return Quantized(values, scales, group)

    def prepare(self, weight: Tensor, group: int) -> Sequence[Tensor]:
        return [dense_rows(weight)]

    def multiply(
        self, x: Quantized, weight: Sequence[Tensor], bias: Tensor | None, gelu: bool, dtype: torch.dtype
    ) -> Tensor:
        out = in_huge_pages(x.values.new_empty((len(x.values), len(weight[0])), dtype=dtype))
        _launch("linear_int8", x, weight[0], bias, gelu, out)
        return out


class OneDnnInt8(CppInt8):
    """oneDNN multiplies, with AMX where there is any."""

    name = "onednn_int8"

    def check(self, x: Tensor, weight: Tensor) -> None:
        super().check(x, weight)
        if not (torch.backends.mkldnn.enabled and cpu_has_vnni() and _sums_exactly()):
            raise Missing("PyTorch has no quick and exact int8 matmul here: it needs oneDNN and AVX-512 with VNNI")

    def prepare(self, weight: Tensor, group: int) -> Sequence[Tensor]:
        return self.quantize(weight, None, group)[:2]

    def multiply(
        self, x: Quantized, weight: Sequence[Tensor], bias: Tensor | None, gelu: bool, dtype: torch.dtype
    ) -> Tensor:
        values, scales = weight
        out = in_huge_pages(x.values.new_empty((len(x.values), len(values)), dtype=dtype))
        step = max(_SUMS_AT_ONCE // len(values), 1024)
        for rows, row_scales, result in zip(*(each.split(step) for each in (x.values, x.scales, out)), strict=True):
            sums = int_mm(rows, values.t())
            _launch("rescale", Quantized(rows, row_scales, x.group), values, bias, gelu, result, sums, scales)
        return out


def _launch(
    name: str, x: Quantized, weight: Tensor, bias: Tensor | None, gelu: bool, out: Tensor, *rest: Tensor
) -> None:
    bias = None if bias is None else bias.contiguous()
    args = _Int8Args(
        *map(address, (x.values, x.scales, weight, bias, out, *(rest or (None, None)))),
        *(len(out), *weight.shape, x.values.size(1), weight.stride(0), x.group, gelu, uses_vnni()),
        torch.get_num_threads(),
    )
    launch(name, out.dtype, args)


def uses_vnni() -> bool:
    return toolchain.instruction_set() == "avx512" and cpu_has_vnni()


@cache
def _sums_exactly() -> bool:
    """If oneDNN has been limited to older instructions, its sums saturate."""
    largest = torch.full((64, 256), 127, dtype=torch.int8, device="cpu")
    return bool((int_mm(largest, largest.t()) == 256 * 127**2).all())
