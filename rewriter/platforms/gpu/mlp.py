"""GELU in the matmul's epilogue, which saves writing and reading the hidden layer once."""

import math
from typing import Any

import torch
from torch import Tensor

from rewriter import ops
from rewriter.engine.kernel import Epilogue
from rewriter.engine.nodes import dtype_name, same_shape
from rewriter.engine.refusal import require
from rewriter.measure.tuner import Runners, require_win
from rewriter.plan.graph import PLAIN
from rewriter.platforms.gpu import tuning
from rewriter.torch_internals.operators import addmm_gelu

NAME = "gelu_epilogue"


@torch.library.custom_op("rewriter::gpu_linear_gelu", mutates_args=(), device_types="cuda")
def gpu_linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """An operator of our own, since Inductor would take PyTorch's apart again."""
    return addmm_gelu(bias, x.flatten(0, -2), weight.t()).unflatten(0, x.shape[:-1]).contiguous()


@gpu_linear_gelu.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.size(0)))


def _check(x: Tensor, up: Any, up_bias: Any, down: Any, **_: Any) -> None:
    require(up is not None and down is not None, "the linears have adapters, so the GELU is left to the backend")
    require(up_bias is not None and same_shape(up_bias.shape, up.shape[:1]), "the epilogue needs a bias of one row")
    tuning.require_on_gpu(x, up, up_bias)
    require(x.dtype in (torch.float16, torch.bfloat16), f"it takes no {dtype_name(x.dtype)}")
    require(x.dim() >= 2 and up.dim() == 2, "it takes matrices, not vectors")
    require(not torch.is_autocast_enabled("cuda"), "autocast does not reach inside it")


def _is_faster(x: Tensor, up: Tensor, **_: Any) -> None:
    case = x.dtype, tuning.size_class(math.prod(x.shape[:-1])), *map(int, up.shape)
    require_win(NAME, tuning.timings(_runners, x.device, case), "on this GPU")


def _runners(device: torch.device, case: tuple[Any, ...]) -> Runners:
    dtype, rows, columns, depth = case
    shapes = enumerate([(rows, depth), (columns, depth), (columns,)])
    x, weight, bias = (tuning.sample(*shape, dtype=dtype, device=device, seed=seed) for seed, shape in shapes)
    weight *= depth**-0.5
    return {
        PLAIN: lambda: ops.gelu_mlp.plain(x, weight, bias, None, None),
        NAME: lambda: addmm_gelu(bias, x, weight.t()),
    }


def _run(x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor | None) -> Tensor:
    return ops.linear(gpu_linear_gelu(x, up, up_bias), down, down_bias)


KERNELS = [Epilogue(NAME, ops.gelu_mlp, _run, _check, _is_faster)]
