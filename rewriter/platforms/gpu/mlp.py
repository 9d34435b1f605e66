"""GELU in the matmul's epilogue, which saves writing and reading the hidden layer once."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rewriter import ops
from rewriter.engine.kernel import PLAIN, Kernel
from rewriter.engine.nodes import dtype_name, same_shape
from rewriter.engine.refusal import require
from rewriter.platforms.gpu import race
from rewriter.platforms.race import Runners, require_win
from rewriter.torch_internals import addmm_gelu

NAME = "gelu_epilogue"


@torch.library.custom_op("rewriter::gpu_linear_gelu", mutates_args=(), device_types="cuda")
def gpu_linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """An operator of our own, since Inductor would take PyTorch's apart again."""
    return addmm_gelu(bias, x.flatten(0, -2), weight.t()).unflatten(0, x.shape[:-1]).contiguous()


@gpu_linear_gelu.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.size(0)))


def _check(x: Tensor, up: Any, bias: Any, down: Any, down_bias: Any) -> None:
    require(up is not None and down is not None, "the linears have adapters, so the GELU is left to the backend")
    require(bias is not None and same_shape(bias.shape, up.shape[:1]), "the epilogue needs a bias of one row")
    race.require_on_gpu(x, up, bias)
    require(x.dtype in (torch.float16, torch.bfloat16), f"it takes no {dtype_name(x.dtype)}")
    require(x.dim() >= 2 and up.dim() == 2, "it takes matrices, not vectors")
    require(not torch.is_autocast_enabled("cuda"), "autocast does not reach inside it")


def _is_faster(x: Tensor, up: Tensor, *args: Any) -> None:
    case = x.dtype, race.size_class(math.prod(x.shape[:-1])), *map(int, up.shape)
    require_win(NAME, race.timings(_runners, x.device, case), "on this GPU")


def _runners(device: torch.device, case: tuple[Any, ...]) -> Runners:
    dtype, rows, columns, depth = case
    shapes = enumerate([(rows, depth), (columns, depth), (columns,)])
    x, weight, bias = (race.sample(*shape, dtype=dtype, device=device, seed=seed) for seed, shape in shapes)
    weight *= depth**-0.5
    return {
        PLAIN: lambda: ops.gelu_mlp.plain(x, weight, bias, None, None),
        NAME: lambda: addmm_gelu(bias, x, weight.t()),
    }


def _run(x: Tensor, up: Tensor, bias: Tensor, down: Tensor, down_bias: Tensor | None) -> Tensor:
    return F.linear(gpu_linear_gelu(x, up, bias), down, down_bias)


KERNELS = [Kernel(NAME, ops.gelu_mlp, _run, _check, _is_faster)]
