"""Linears in C++, on AMX or in oneDNN, alone or with an MLP's GELU as their epilogue."""

import ctypes
from ctypes import c_int64, c_void_p
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rewriter import ops
from rewriter._torch.operators import onednn_linear, onednn_takes
from rewriter.ir.kernel import Epilogue, Kernel, TimedKernel
from rewriter.ir.nodes import dtype_name, same_shape
from rewriter.ir.refusal import require
from rewriter.platforms.cpu.native import address, dense_rows, fields, in_huge_pages, launch
from rewriter.platforms.cpu.operands import require_cpu_floats, require_library

CPP, AMX, ONEDNN = "cpp_gemm", "amx_gemm", "onednn"
_SMALLEST_WEIGHT = 128 * 128  # below this the call costs more than any kernel saves
_ROWS_FOR_FOUR_THREADS = 1056  # the most that linear.h multiplies with one packing of the weight
_ROWS_ON_TILES = 2112  # tiles multiply so quickly that packing has to be spread over more


class _LinearArgs(ctypes.Structure):
    _fields_ = fields(c_void_p, "x weight bias out") + fields(
        c_int64, "rows columns depth x_stride weight_stride gelu threads"
    )


def cpp_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool, on_tiles: bool = False) -> Tensor:
    out = in_huge_pages(x.new_empty((*x.shape[:-1], len(weight))))
    if out.numel():
        _linear_into(out, x.flatten(0, -2), weight, bias, gelu, on_tiles)
    return out


def _cpp_mlp(
    x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None, on_tiles: bool = False
) -> Tensor:
    """Runs the rows in chunks through one buffer, as fresh pages for the hidden layer can take a fifth of the time."""
    out, rows = in_huge_pages(x.new_empty((*x.shape[:-1], len(down)))), x.flatten(0, -2)
    if not out.numel():
        return out
    most = (_ROWS_ON_TILES if on_tiles else _ROWS_FOR_FOUR_THREADS) * max(1, torch.get_num_threads() // 4)
    count = -(-len(rows) // most)
    parts = rows.chunk(count)
    hidden = in_huge_pages(x.new_empty((len(parts[0]), len(up))))
    for part, result in zip(parts, out.flatten(0, -2).chunk(count), strict=True):
        _linear_into(hidden, part, up, up_bias, True, on_tiles)
        _linear_into(result, hidden[: len(part)], down, down_bias, False, on_tiles)
    return out


def _linear_into(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool, on_tiles: bool) -> None:
    x, weight = dense_rows(x), dense_rows(weight)
    bias = None if bias is None else bias.contiguous()
    sizes = len(x), *weight.shape, x.stride(0), weight.stride(0)
    args = _LinearArgs(*map(address, (x, weight, bias, out)), *sizes, gelu, torch.get_num_threads())
    launch("linear", x.dtype, args, on_tiles)


@torch.library.custom_op("rewriter::cpu_linear", mutates_args=(), device_types="cpu")
def cpu_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool, library: str) -> Tensor:
    if library != ONEDNN:
        return cpp_linear(x, weight, bias, gelu, library == AMX)
    return onednn_linear(x, weight.contiguous(), None if bias is None else bias.contiguous(), gelu)


@cpu_linear.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool, library: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.size(0)))


cpu_mlp = torch.library.custom_op("rewriter::cpu_mlp", _cpp_mlp, mutates_args=(), device_types="cpu")


@cpu_mlp.register_fake
def _(x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], down.size(0)))


def _check(library: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    require_cpu_floats(x, weight, bias)
    require(x.dim() >= 2 and weight.dim() == 2 and weight.numel() > 0, "it takes matrices, not vectors")
    require(bias is None or same_shape(bias.shape, weight.shape[:1]), "the bias is broadcast")
    if library != ONEDNN:
        require_library(x.dtype, library == AMX)
    else:
        require(onednn_takes(x.dtype), f"oneDNN has no {dtype_name(x.dtype)} on this CPU")


def _may_gain(weights: list[Tensor]) -> None:
    require(weights[0].numel() >= _SMALLEST_WEIGHT, "the weight is too small to gain")
    require(all(x.stride(1) == 1 for x in weights), "it would copy a transposed weight on each call")


def _kernels(library: str) -> list[Kernel]:
    def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return cpu_linear(x, weight, bias, False, library)

    def mlp(x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None) -> Tensor:
        if library != ONEDNN:
            return cpu_mlp(x, up, up_bias, down, down_bias, library == AMX)
        return ops.linear(cpu_linear(x, up, up_bias, True, library), down, down_bias)  # which is lowered in its turn

    def check_mlp(x: Tensor, up: Any, up_bias: Any, down: Any, down_bias: Any) -> None:
        require(up is not None and down is not None, "it takes a whole MLP, and a linear stays outside this op")
        _check(library, x, up, up_bias)
        if library != ONEDNN:
            _check(library, x, down, down_bias)

    def mlp_may_gain(up: Tensor, down: Tensor, **_: Any) -> None:
        _may_gain([up, down] if library != ONEDNN else [up])

    return [
        Epilogue(library, ops.gelu_mlp, mlp, check_mlp, mlp_may_gain),
        TimedKernel(library, ops.linear, linear, partial(_check, library), lambda weight, **_: _may_gain([weight])),
    ]


KERNELS = [*_kernels(CPP), *_kernels(ONEDNN), *_kernels(AMX)]
