"""Gated linear attention in C++."""

import torch
from torch import Tensor

from rewriter import ops
from rewriter.ir.kernel import Kernel
from rewriter.platforms.cpu import native, toolchain
from rewriter.platforms.cpu.operands import require_cpu_floats


@torch.library.custom_op("rewriter::cpu_recurrence", mutates_args=(), device_types="cpu")
def cpu_recurrence(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, state: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    return native.recurrence(query, key, value, decay, state, scale)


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
