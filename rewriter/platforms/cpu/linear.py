"""Which library runs a linear, alone or in an MLP with GELU as its epilogue."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rewriter import ops
from rewriter.engine.kernel import PLAIN, Kernel
from rewriter.engine.nodes import aten, dtype_name, same_shape
from rewriter.engine.refusal import require
from rewriter.platforms.cpu import native, toolchain
from rewriter.platforms.cpu.race import require_cpu_floats, sample, timings
from rewriter.platforms.race import Runners, require_win, winner
from rewriter.torch_internals import onednn_linear, onednn_takes, size_hint

CPP, ONEDNN = "cpp_gemm", "onednn"
_SMALLEST_WEIGHT = 128 * 128  # below this the call costs more than any kernel saves


class _Size(NamedTuple):
    """A class of linears. Few rows are bound by reading the weight, and a few dozen by rearranging it."""

    name: str
    most_rows: float
    rows: int  # this and the next are its race's
    columns_per_thread: int


_SIZES = [
    _Size("up to 4 rows", 4, 1, 4096),
    _Size("5 to 192 rows", 192, 64, 1024),
    _Size("over 192 rows", float("inf"), 512, 1024),
]
_RACE_DEPTH = 1536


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
    rows = size_hint(math.prod(x.shape[:-1]))  # as first called: a guard would recompile for another length
    size = next(size for size in _SIZES if size is _SIZES[-1] or (rows is not None and rows <= size.most_rows))
    seconds = timings(_runners, x.dtype, size.rows, size.columns_per_thread)
    # With its epilogue, oneDNN saves a pass over the hidden layer even where its matmul only equals PyTorch's.
    is_mlp = len(layers) > 2
    if not (library == ONEDNN and is_mlp and _has_instructions(x.dtype) and winner(seconds) == PLAIN):
        require_win(library, seconds, f"for {size.name} on this CPU")


def _runners(dtype: torch.dtype, rows: int, columns_per_thread: int) -> Runners:
    columns = min(columns_per_thread * torch.get_num_threads(), 16384)
    x, weight = sample(rows, _RACE_DEPTH, dtype=dtype), sample(columns, _RACE_DEPTH, dtype=dtype)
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
    is_pytorchs = library == ONEDNN and _has_instructions(x.dtype)
    return F.linear(hidden, *layers[2:]) if is_pytorchs else _linear(library, hidden, *layers[2:])


def _kernels(op: Any, run: Callable[..., Tensor]) -> list[Kernel]:
    return [
        Kernel(name, op, partial(run, name), partial(_check, name), partial(_is_faster, name)) for name in (CPP, ONEDNN)
    ]


KERNELS = [*_kernels(ops.gelu_mlp, _mlp), *_kernels(aten.linear.default, _linear)]
