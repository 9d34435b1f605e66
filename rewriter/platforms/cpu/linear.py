"""Which library runs a linear, alone or in an MLP with GELU as its epilogue."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rewriter import ops
from rewriter.engine.kernel import PLAIN, Kernel
from rewriter.engine.nodes import aten, dtype_name, same_shape
from rewriter.engine.refusal import require
from rewriter.platforms.cpu import native, toolchain
from rewriter.platforms.cpu.race import Runners, require_cpu_floats, require_winner, sample
from rewriter.torch_internals import onednn_linear, onednn_takes

CPP, ONEDNN = "cpp_gemm", "onednn"
_SMALLEST_WEIGHT = 128 * 128  # below this the call costs more than any kernel saves


@torch.library.custom_op("rewriter::cpu_linear", mutates_args=(), device_types="cpu")
def cpu_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool, library: str) -> Tensor:
    if library == CPP:
        return native.linear(x, weight, bias, gelu)
    return onednn_linear(x, weight.contiguous(), None if bias is None else bias.contiguous(), gelu)


@cpu_linear.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool, library: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.size(0)))


def _has_instructions(dtype: torch.dtype) -> bool:
    """Whether the CPU multiplies this half dtype itself. PyTorch's linear is then oneDNN's, and hard to beat."""
    has_bf16 = toolchain.instruction_set() in ("avx512_bf16", None)
    return dtype != torch.float32 and onednn_takes(dtype) and (has_bf16 or dtype == torch.float16)


def _check(library: str, x: Tensor, *layers: Any) -> None:
    require_cpu_floats(x, *layers)
    for weight, bias in zip(layers[::2], layers[1::2], strict=True):
        require(weight is not None, "the linears have adapters, so the GELU is left to the backend")
        require(x.dim() >= 2 and weight.dim() == 2 and weight.numel() > 0, "it takes matrices, not vectors")
        require(bias is None or same_shape(bias.shape, weight.shape[:1]), "the bias is broadcast")
    if library == CPP:
        toolchain.library(x.dtype)
    else:
        require(onednn_takes(x.dtype), f"oneDNN has no {dtype_name(x.dtype)} on this CPU")


def _is_faster(library: str, x: Tensor, *layers: Any) -> None:
    require(all(weight.numel() >= _SMALLEST_WEIGHT for weight in layers[::2]), "the weight is too small to gain")
    require(all(weight.stride(1) == 1 for weight in layers[::2]), "it would copy a transposed weight on each call")
    if _has_instructions(x.dtype):
        has_epilogue = library == ONEDNN and len(layers) > 2
        require(has_epilogue, f"PyTorch's linear uses this CPU's {dtype_name(x.dtype)} instructions")
    else:
        require_winner(library, _runners, x.dtype)


def _runners(dtype: torch.dtype) -> Runners:
    x, weight = sample(384, 1536, dtype=dtype), sample(512 * torch.get_num_threads(), 1536, dtype=dtype)
    runners: dict[str, Callable[[], Tensor]] = {PLAIN: lambda: F.linear(x, weight)}
    if toolchain.kernels(dtype).available:
        runners[CPP] = lambda: native.linear(x, weight, None, False)
    if onednn_takes(dtype):
        runners[ONEDNN] = lambda: onednn_linear(x, weight, None, False)
    return runners


def _linear(library: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return cpu_linear(x, weight, bias, False, library)


def _mlp(library: str, x: Tensor, *layers: Any) -> Tensor:
    hidden = cpu_linear(x, *layers[:2], True, library)
    return F.linear(hidden, *layers[2:]) if _has_instructions(x.dtype) else _linear(library, hidden, *layers[2:])


def _kernels(op: Any, run: Callable[..., Tensor]) -> list[Kernel]:
    return [
        Kernel(name, op, partial(run, name), partial(_check, name), partial(_is_faster, name)) for name in (CPP, ONEDNN)
    ]


KERNELS = [*_kernels(ops.gelu_mlp, _mlp), *_kernels(aten.linear.default, _linear)]
