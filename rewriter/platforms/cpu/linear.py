"""Which library runs a linear, alone or with an MLP's GELU as its epilogue."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rewriter import ops
from rewriter.engine.kernel import Epilogue, Kernel
from rewriter.engine.nodes import dtype_name, same_shape
from rewriter.engine.refusal import require
from rewriter.measure.tuner import Runners, require_win, winner
from rewriter.plan.graph import PLAIN
from rewriter.platforms.cpu import native, toolchain
from rewriter.platforms.cpu.tuning import require_cpu_floats, sample, timings
from rewriter.torch_internals.operators import onednn_linear, onednn_takes
from rewriter.torch_internals.tensors import size_hint

CPP, ONEDNN = "cpp_gemm", "onednn"
_SMALLEST_WEIGHT = 128 * 128  # below this the call costs more than any kernel saves


class _Size(NamedTuple):
    """A class of linears. Few rows are bound by reading the weight, and a few dozen by rearranging it."""

    name: str
    most_rows: float
    rows: int  # this and the next are those that it is timed with
    columns_per_thread: int


_SIZES = [
    _Size("up to 4 rows", 4, 1, 4096),
    _Size("5 to 192 rows", 192, 64, 1024),
    _Size("over 192 rows", float("inf"), 512, 1024),
]
_TIMED_DEPTH = 1536


@torch.library.custom_op("rewriter::cpu_linear", mutates_args=(), device_types="cpu")
def cpu_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool, library: str) -> Tensor:
    if library == CPP:
        return native.linear(x, weight, bias, gelu)
    return onednn_linear(x, weight.contiguous(), None if bias is None else bias.contiguous(), gelu)


@cpu_linear.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool, library: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.size(0)))


def _has_instructions(dtype: torch.dtype) -> bool:
    """Whether the CPU multiplies this half dtype itself. PyTorch's linear is then oneDNN's."""
    has_bf16 = toolchain.instruction_set() in ("avx512_bf16", None)
    return dtype != torch.float32 and onednn_takes(dtype) and (has_bf16 or dtype == torch.float16)


def _check(library: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    require_cpu_floats(x, weight, bias)
    require(x.dim() >= 2 and weight.dim() == 2 and weight.numel() > 0, "it takes matrices, not vectors")
    require(bias is None or same_shape(bias.shape, weight.shape[:1]), "the bias is broadcast")
    if library == CPP:
        toolchain.library(x.dtype)
    else:
        require(onednn_takes(x.dtype), f"oneDNN has no {dtype_name(x.dtype)} on this CPU")


def _is_faster(library: str, x: Tensor, weight: Tensor, *, with_gelu: bool = False, **_: Any) -> None:
    require(weight.numel() >= _SMALLEST_WEIGHT, "the weight is too small to gain")
    require(weight.stride(1) == 1, "it would copy a transposed weight on each call")
    rows = size_hint(math.prod(x.shape[:-1]))  # as first called: a guard would recompile for another length
    size = next(size for size in _SIZES if size is _SIZES[-1] or (rows is not None and rows <= size.most_rows))
    seconds = timings(_runners, x.dtype, size.rows, size.columns_per_thread)
    # With its epilogue, oneDNN saves a pass over the hidden layer even where its matmul only equals PyTorch's.
    if not (library == ONEDNN and with_gelu and _has_instructions(x.dtype) and winner(seconds) == PLAIN):
        require_win(library, seconds, f"for {size.name} on this CPU")


def _runners(dtype: torch.dtype, rows: int, columns_per_thread: int) -> Runners:
    columns = min(columns_per_thread * torch.get_num_threads(), 16384)
    x, weight = sample(rows, _TIMED_DEPTH, dtype=dtype), sample(columns, _TIMED_DEPTH, dtype=dtype)
    runners: dict[str, Callable[[], Tensor]] = {PLAIN: lambda: F.linear(x, weight)}
    if toolchain.kernels(dtype).available:
        runners[CPP] = lambda: native.linear(x, weight, None, False)
    if onednn_takes(dtype):
        runners[ONEDNN] = lambda: onednn_linear(x, weight, None, False)
    return runners


def _kernels(library: str) -> list[Kernel]:
    def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return cpu_linear(x, weight, bias, False, library)

    def mlp(x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None) -> Tensor:
        return ops.linear(cpu_linear(x, up, up_bias, True, library), down, down_bias)  # which is lowered in its turn

    def check_mlp(x: Tensor, up: Any, up_bias: Any, down: Any, **_: Any) -> None:
        require(up is not None and down is not None, "the linears have adapters, so the GELU is left to the backend")
        _check(library, x, up, up_bias)

    return [
        Epilogue(library, ops.gelu_mlp, mlp, check_mlp, lambda x, up, **_: _is_faster(library, x, up, with_gelu=True)),
        Kernel(library, ops.linear, linear, partial(_check, library), partial(_is_faster, library)),
    ]


KERNELS = [*_kernels(CPP), *_kernels(ONEDNN)]
