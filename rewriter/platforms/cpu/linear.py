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

_LIBRARIES = CPP, ONEDNN = "cpp_gemm", "onednn"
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


def _check_layer(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    require_cpu_floats(x, weight, bias)
    require(x.dim() >= 2 and weight.dim() == 2, "it takes matrices, not vectors")
    require(bias is None or same_shape(bias.shape, weight.shape[:1]), "the bias is broadcast")
    require(weight.numel() >= _SMALLEST_WEIGHT, "the weight is too small to gain from it")


def _check_library(library: str, dtype: torch.dtype, *, epilogue: bool) -> None:
    if _has_instructions(dtype):
        require(
            library == ONEDNN and epilogue,
            f"PyTorch's linear uses this CPU's {dtype_name(dtype)} instructions",
        )
        return
    if library == CPP:
        toolchain.library(dtype)
    else:
        require(onednn_takes(dtype), f"oneDNN has no {dtype_name(dtype)} on this CPU")
    require_winner(library, _runners, dtype)


def _runners(dtype: torch.dtype) -> Runners:
    x, weight = sample(384, 1536, dtype=dtype), sample(512 * torch.get_num_threads(), 1536, dtype=dtype)
    runners: dict[str, Callable[[], Tensor]] = {PLAIN: lambda: F.linear(x, weight)}
    if toolchain.kernels(dtype).available:
        runners[CPP] = lambda: native.linear(x, weight, None, False)
    if onednn_takes(dtype):
        runners[ONEDNN] = lambda: onednn_linear(x, weight, None, False)
    return runners


def _check_linear(library: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    _check_layer(x, weight, bias)
    _check_library(library, x.dtype, epilogue=False)


def _linear(library: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return cpu_linear(x, weight, bias, False, library)


def _check_mlp(library: str, x: Tensor, *layers: Any) -> None:
    _check_layer(x, *layers[:2])
    _check_layer(x, *layers[2:])
    _check_library(library, x.dtype, epilogue=True)


def _mlp(library: str, x: Tensor, *layers: Any) -> Tensor:
    hidden = cpu_linear(x, *layers[:2], True, library)
    return F.linear(hidden, *layers[2:]) if _has_instructions(x.dtype) else _linear(library, hidden, *layers[2:])


KERNELS = [
    *(Kernel(name, ops.gelu_mlp, partial(_mlp, name), partial(_check_mlp, name)) for name in _LIBRARIES),
    *(Kernel(name, aten.linear.default, partial(_linear, name), partial(_check_linear, name)) for name in _LIBRARIES),
]
