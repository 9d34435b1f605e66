"""Passes tensors to the C++ kernels. They use no torch header, so they build in seconds for any torch."""

import ctypes
import mmap
from ctypes import c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rewriter._torch.operators import cpu_has_vnni
from rewriter.platforms.cpu import amx, toolchain

_HUGE_PAGE = 2 << 20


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


def library(dtype: torch.dtype, on_tiles: bool = False) -> ctypes.CDLL:
    return amx.library(dtype) if on_tiles else toolchain.library(dtype)


def launch(name: str, dtype: torch.dtype, args: ctypes.Structure, on_tiles: bool = False) -> None:
    """Calls a kernel twice: without a workspace it only says how large one must be."""
    kernel = getattr(library(dtype, on_tiles), name)
    kernel.restype = c_int64
    words = kernel(ctypes.byref(args), None)
    workspace = in_huge_pages(torch.empty(max(words, 1), dtype=torch.float32, device="cpu"))
    kernel(ctypes.byref(args), c_void_p(workspace.data_ptr()))


def uses_vnni() -> bool:
    return toolchain.instruction_set() == "avx512" and cpu_has_vnni()


def in_huge_pages(fresh: Tensor) -> Tensor:
    """`fresh`, in huge pages if the system has them. Faulting in small ones takes longer than a norm."""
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
    """An empty tensor laid out like x, as SDPA's and elementwise results are, but with dense rows."""
    out = torch.empty_like(x)
    return out if out.stride(-1) == 1 else x.new_empty(x.shape)
