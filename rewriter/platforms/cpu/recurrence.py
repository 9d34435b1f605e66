"""Gated linear attention in C++."""

import ctypes
from ctypes import c_double, c_int64, c_void_p

import torch
from torch import Tensor

from rewriter import ops
from rewriter.ir.kernel import Kernel
from rewriter.platforms.cpu import toolchain
from rewriter.platforms.cpu.native import fields, launch
from rewriter.platforms.cpu.operands import require_cpu_floats


class _RecurrenceArgs(ctypes.Structure):
    _fields_ = (
        fields(c_void_p, "query key decay value state out")
        + fields(c_int64, "sequences tokens key_size value_size threads")
        + fields(c_double, "scale")
    )


@torch.library.custom_op("rewriter::cpu_recurrence", mutates_args=(), device_types="cpu")
def cpu_recurrence(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, state: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """`ops.gated_linear_attention` on fp32 tensors."""
    out, state = value.new_empty(value.shape), state.clone(memory_format=torch.contiguous_format)
    tensors = [*(x.contiguous() for x in (query, key, decay, value)), state, out]
    sizes = (query.shape[:-2].numel(), *query.shape[-2:], value.size(-1), torch.get_num_threads())
    launch("recurrence", torch.float32, _RecurrenceArgs(*(x.data_ptr() for x in tensors), *sizes, scale))
    return out, state


@cpu_recurrence.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, state: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return value.new_empty(value.shape), state.new_empty(state.shape)


def _check(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, state: Tensor | None, scale: float) -> None:
    for x in filter(torch.is_tensor, (query, key, value, decay, state)):
        require_cpu_floats(x)
    toolchain.library(torch.float32)


def _run(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, state: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    shape = (*key.shape[:-2], key.size(-1), value.size(-1))
    start = value.new_zeros(shape) if state is None else state.expand(shape)
    out, final = cpu_recurrence(*(x.float() for x in (query, key, value, decay, start)), scale)
    return out.to(value.dtype), final.to(start.dtype)


KERNELS = [Kernel("cpp_recurrence", ops.gated_linear_attention, _run, _check)]
