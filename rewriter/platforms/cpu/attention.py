"""Flash attention in C++, on vectors or on AMX's tiles."""

import ctypes
from ctypes import c_double, c_int64, c_void_p
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rewriter import ops
from rewriter.ir.kernel import TimedKernel
from rewriter.ir.nodes import same_shape, same_size
from rewriter.ir.refusal import require
from rewriter.ops.op import Op
from rewriter.ops.quantized import quantized_attention
from rewriter.platforms.attention_call import AttentionCall
from rewriter.platforms.cpu.native import (
    Strided,
    address,
    dense_like,
    dense_rows,
    fields,
    in_huge_pages,
    launch,
    strided,
    uses_vnni,
)
from rewriter.platforms.cpu.operands import require_cpu_floats, require_library

NAME = "cpp_flash"
_FEW_QUERIES = 32  # below this most lanes would idle


class _AttentionArgs(ctypes.Structure):
    _fields_ = (
        fields(Strided, "query key value out")
        + fields(c_void_p, "keep")
        + fields(c_int64, "batches heads key_heads queries keys size causal int8 vnni threads")
        + fields(c_double, "scale")
    )


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keep: Tensor | None,
    scale: float,
    causal: bool = False,
    on_tiles: bool = False,
    int8: bool = False,
) -> Tensor:
    """On `[batch, heads, tokens, size]`. `keep` is bool and broadcasts to `[batch, keys]`, and None if `causal`."""
    out = in_huge_pages(dense_like(query))
    if not out.numel() or not key.numel():
        return out.zero_()
    (batches, heads, queries, size), (_, key_heads, keys, _) = query.shape, key.shape
    tensors = [dense_rows(query), dense_rows(key), dense_rows(value), out]
    keep = None if keep is None else keep.expand(batches, keys).contiguous()
    sizes = batches, heads, key_heads, queries, keys, size
    switches = causal, int8, uses_vnni()
    args = _AttentionArgs(*map(strided, tensors), address(keep), *sizes, *switches, torch.get_num_threads(), scale)
    launch("attention", query.dtype, args, on_tiles)
    return out


@torch.library.custom_op("rewriter::cpu_attention", mutates_args=(), device_types="cpu")
def cpu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keep: Tensor | None,
    scale: float,
    causal: bool = False,
    on_tiles: bool = False,
    int8: bool = False,
) -> Tensor:
    # Decided here and not when compiling, where it would tie the graph to a range of lengths.
    if int8 or query.size(2) >= _FEW_QUERIES:
        return flash_attention(query, key, value, keep, scale, causal, on_tiles, int8)
    mask = None if keep is None else keep[:, None, None]
    return dense_like(query).copy_(ops.attention.plain(query, key, value, mask, scale, causal, True))


@cpu_attention.register_fake
def _(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return dense_like(query)


def _check(on_tiles: bool, **args: Any) -> None:
    call = AttentionCall(**args)
    require_cpu_floats(*call.operands)
    require(all(x.dim() == 4 for x in call.operands), "it takes tensors of rank 4")
    (query, key, value), mask = map(call.swapped, call.operands), call.mask
    require(mask is None or not call.causal, "it takes a mask or the causal flag, not both")
    require(same_shape(key.shape, value.shape), "keys and values have different shapes")
    require(same_size(query.size(0), key.size(0)), "it does not broadcast over the batch")
    require(not same_size(query.size(2), 1), "a single query is faster in PyTorch's kernel")
    if mask is not None:
        require(mask.dtype == torch.bool, "it takes no additive mask")
        require(call.is_padding, "the mask differs by head or by query")
    size = int(query.size(-1))
    require(size % 8 == 0 and 16 <= size <= 256, f"a head size of {size} is no multiple of 8 from 16 to 256")
    require_library(query.dtype, on_tiles)


def _is_allowed(**_: object) -> None:
    require(torch.backends.cuda.flash_sdp_enabled(), "flash attention is turned off for SDPA")


def _run(on_tiles: bool, int8: bool, **args: Any) -> Tensor:
    call = AttentionCall(**args)
    keep = None if call.mask is None else call.kept_keys()
    return call.swapped(
        cpu_attention(*map(call.swapped, call.operands), keep, call.factor, call.causal, on_tiles, int8)
    )


def _kernel(name: str, op: Op, on_tiles: bool) -> TimedKernel:
    run = partial(_run, on_tiles, op is quantized_attention)
    return TimedKernel(name, op, run, partial(_check, on_tiles), _is_allowed)


KERNELS = [
    _kernel(NAME, ops.attention, on_tiles=False),
    _kernel("amx_flash", ops.attention, on_tiles=True),
    _kernel("cpp_flash_int8", quantized_attention, on_tiles=False),
    _kernel("amx_flash_int8", quantized_attention, on_tiles=True),
]
