"""When the C++ flash attention is used."""

from typing import Any

import torch
from torch import Tensor

from rewriter import ops
from rewriter.ir.kernel import TimedKernel
from rewriter.ir.nodes import same_shape, same_size
from rewriter.ir.refusal import require
from rewriter.platforms.attention_call import AttentionCall
from rewriter.platforms.cpu import native, toolchain
from rewriter.platforms.cpu.operands import require_cpu_floats

NAME = "cpp_flash"
_FEW_QUERIES = 32  # below this most lanes would idle


@torch.library.custom_op("rewriter::cpu_attention", mutates_args=(), device_types="cpu")
def cpu_attention(
    query: Tensor, key: Tensor, value: Tensor, keep: Tensor | None, scale: float, causal: bool = False
) -> Tensor:
    # Decided here and not when compiling, where it would tie the graph to a range of lengths.
    if query.size(2) >= _FEW_QUERIES:
        return native.attention(query, key, value, keep, scale, causal)
    mask = None if keep is None else keep[:, None, None]
    return native.dense_like(query).copy_(ops.attention.plain(query, key, value, mask, scale, causal, True))


@cpu_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, keep: Tensor | None, scale: float, causal: bool = False) -> Tensor:
    return native.dense_like(query)


def _check(**args: Any) -> None:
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
    toolchain.library(query.dtype)


def _is_allowed(**_: object) -> None:
    require(torch.backends.cuda.flash_sdp_enabled(), "flash attention is turned off for SDPA")


def _run(**args: Any) -> Tensor:
    call = AttentionCall(**args)
    keep = None if call.mask is None else call.kept_keys()
    return call.swapped(cpu_attention(*map(call.swapped, call.operands), keep, call.factor, call.causal))


KERNELS = [TimedKernel(NAME, ops.attention, _run, _check, _is_allowed)]
