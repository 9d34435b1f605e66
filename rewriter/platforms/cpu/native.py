"""Calls the C++ kernels on tensors. They use no torch header, so they build in seconds for any torch."""

import ctypes
import mmap
from ctypes import c_double, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rewriter.platforms.cpu import toolchain

_HUGE_PAGE = 2 << 20
_ROWS_FOR_FOUR_THREADS = 1056  # the most that linear.h multiplies with one packing of the weight


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Strided(ctypes.Structure):
    _fields_ = fields(c_void_p, "data") + fields(c_int64, "stride0 stride1 stride2")


def strided(x: Tensor | None) -> Strided:
    """x, with up to four axes, as it broadcasts to four. The caller keeps it alive."""
    if x is None:
        return Strided()
    strides = [0 if size == 1 else stride for size, stride in zip(x.shape, x.stride(), strict=True)]
    return Strided(x.data_ptr(), *[0] * (4 - x.dim()), *strides[:-1])


def address(x: Tensor | None) -> int | None:
    return None if x is None else x.data_ptr()


class _AttentionArgs(ctypes.Structure):
    _fields_ = (
        fields(Strided, "query key value out")
        + fields(c_void_p, "keep")
        + fields(c_int64, "batches heads key_heads queries keys size causal threads")
        + fields(c_double, "scale")
    )


class _LinearArgs(ctypes.Structure):
    _fields_ = fields(c_void_p, "x weight bias out") + fields(
        c_int64, "rows columns depth x_stride weight_stride gelu threads"
    )


class _RecurrenceArgs(ctypes.Structure):
    _fields_ = (
        fields(c_void_p, "query key decay value state out")
        + fields(c_int64, "sequences tokens key_size value_size threads")
        + fields(c_double, "scale")
    )


def launch(name: str, dtype: torch.dtype, args: ctypes.Structure) -> None:
    kernel = getattr(toolchain.library(dtype), name)
    kernel.restype = c_int64
    words = kernel(ctypes.byref(args), None)
    workspace = torch.empty(max(words, 1), dtype=torch.float32, device="cpu")
    kernel(ctypes.byref(args), c_void_p(workspace.data_ptr()))


def in_huge_pages(fresh: Tensor) -> Tensor:
    """Asks for them for a result that is about to be written: faulting in small pages takes longer than a norm."""
    start = -(-fresh.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
    length = (fresh.data_ptr() + fresh.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
    if length > 0:
        _libc().madvise(c_void_p(start), c_size_t(length), mmap.MADV_HUGEPAGE)  # only advice, so it may fail
    return fresh


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def dense_like(x: Tensor) -> Tensor:
    """Laid out like x, as the results of SDPA and of elementwise operators are, but with dense rows."""
    out = torch.empty_like(x)
    return out if out.stride(-1) == 1 else x.new_empty(x.shape)


def attention(
    query: Tensor, key: Tensor, value: Tensor, keep: Tensor | None, scale: float, causal: bool = False
) -> Tensor:
    """On `[batch, heads, tokens, size]`. `keep` is bool and broadcasts to `[batch, keys]`, and None if `causal`."""
    out = in_huge_pages(dense_like(query))
    if not out.numel() or not key.numel():
        return out.zero_()
    (batches, heads, queries, size), (_, key_heads, keys, _) = query.shape, key.shape
    tensors = [dense_rows(query), dense_rows(key), dense_rows(value), out]
    keep = None if keep is None else keep.expand(batches, keys).contiguous()
    args = _AttentionArgs(
        *map(strided, tensors),
        address(keep),
        *(batches, heads, key_heads, queries, keys, size, causal),
        torch.get_num_threads(),
        scale,
    )
    launch("attention", query.dtype, args)
    return out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    out = in_huge_pages(x.new_empty((*x.shape[:-1], len(weight))))
    if out.numel():
        _linear_into(out, x.flatten(0, -2), weight, bias, gelu)
    return out


def mlp(x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None) -> Tensor:
    """Some rows at a time, through one buffer: fresh pages for the whole hidden layer can take a fifth of the time."""
    out, rows = in_huge_pages(x.new_empty((*x.shape[:-1], len(down)))), x.flatten(0, -2)
    if not out.numel():
        return out
    count = -(-len(rows) // (_ROWS_FOR_FOUR_THREADS * max(1, torch.get_num_threads() // 4)))
    parts = rows.chunk(count)
    hidden = in_huge_pages(x.new_empty((len(parts[0]), len(up))))
    for part, result in zip(parts, out.flatten(0, -2).chunk(count), strict=True):
        _linear_into(hidden, part, up, up_bias, True)
        _linear_into(result, hidden[: len(part)], down, down_bias, False)
    return out


def _linear_into(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> None:
    x, weight = dense_rows(x), dense_rows(weight)
    bias = None if bias is None else bias.contiguous()
    args = _LinearArgs(
        *map(address, (x, weight, bias, out)),
        *(len(x), *weight.shape, x.stride(0), weight.stride(0)),
        gelu,
        torch.get_num_threads(),
    )
    launch("linear", x.dtype, args)


def recurrence(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, state: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """On fp32 tensors, as `ops.gated_linear_attention` takes them."""
    out, state = value.new_empty(value.shape), state.clone(memory_format=torch.contiguous_format)
    tensors = [*(x.contiguous() for x in (query, key, decay, value)), state, out]
    sizes = (query.shape[:-2].numel(), *query.shape[-2:], value.size(-1), torch.get_num_threads())
    launch("recurrence", torch.float32, _RecurrenceArgs(*(x.data_ptr() for x in tensors), *sizes, scale))
    return out, state
