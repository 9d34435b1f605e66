"""The attention kernels of a GPU, among which the tuner chooses."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rewriter import ops
from rewriter.ir.kernel import Kernel, TimedKernel
from rewriter.ir.nodes import dtype_name, same_shape, same_size
from rewriter.ir.prologue import hoisted
from rewriter.ir.refusal import require
from rewriter.platforms.attention_call import AttentionCall
from rewriter.platforms.gpu import libraries, operands


def _check(name: str, may_wait: bool, **args: Any) -> None:
    call = AttentionCall(**args)
    query, key, value = call.operands
    operands.require_on_gpu(query, key, value)
    libraries.require_usable(name, query.device)
    require(all(x.dim() == 4 for x in call.operands), "it takes tensors of rank 4")
    takes_fp32 = query.dtype == torch.float32 and name == libraries.EFFICIENT
    require(query.dtype in (torch.float16, torch.bfloat16) or takes_fp32, f"it takes no {dtype_name(query.dtype)}")
    require(same_shape(key.shape, value.shape), "keys and values have different shapes")
    require(same_size(query.size(0), key.size(0)), "it does not broadcast over the batch")
    require(call.mask is None or not call.causal, "it takes a mask or the causal flag, not both")
    require(call.mask is None or call.is_padding, "the mask is additive, or differs by head or by query")
    require(call.mask is None or may_wait, "a CUDA graph cannot wait for the prompts' lengths")
    require(
        name in libraries.IN_PYTORCH or not call.causal,
        "it aligns a causal mask with the last key, where SDPA aligns it with the first",
    )
    size = int(query.size(-1))
    most = 128 if name == libraries.FLASH_4 and operands.capability(query.device)[0] != 9 else 256
    require(size % 8 == 0 and size <= most, f"a head size of {size} is no multiple of 8 up to {most}")


def _kept_keys(keep: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's positions, those that are kept first; and how many those are, on the host."""
    return torch.argsort(keep.to(torch.uint8), dim=-1, descending=True, stable=True), keep.sum(-1).to("cpu")


def _run(name: str, **args: Any) -> Tensor:
    call = AttentionCall(**args)
    query, key, value = map(call.swapped, call.operands)
    if call.mask is None:
        return call.swapped(libraries.gpu_attention(query, key, value, call.factor, call.causal, name))
    kept = map(hoisted, _kept_keys(call.kept_keys().expand(query.size(0), key.size(2))))
    return call.swapped(libraries.gpu_unpadded(query, key, value, *kept, call.factor, name))


def kernels(*, may_wait: bool) -> list[Kernel]:
    return [
        TimedKernel(name, ops.attention, partial(_run, name), partial(_check, name, may_wait))
        for name in libraries.NAMES
    ]
