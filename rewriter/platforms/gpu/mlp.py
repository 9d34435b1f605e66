"""GELU in the matmul's epilogue, which saves writing and reading the hidden layer once."""

from typing import Any

import torch
from torch import Tensor

from rewriter import ops
from rewriter._torch.operators import addmm_gelu
from rewriter.ir.kernel import Epilogue
from rewriter.ir.nodes import dtype_name, same_shape
from rewriter.ir.refusal import require
from rewriter.platforms.gpu.operands import require_on_gpu

NAME = "gelu_epilogue"


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return addmm_gelu(bias, x.flatten(0, -2), weight.t()).unflatten(0, x.shape[:-1]).contiguous()


# An operator of our own, since Inductor would take PyTorch's apart again.
gpu_linear_gelu = torch.library.custom_op(
    "rewriter::gpu_linear_gelu", linear_gelu, mutates_args=(), device_types="cuda"
)


@gpu_linear_gelu.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.size(0)))


def _check(x: Tensor, up: Any, up_bias: Any, down: Any, **_: Any) -> None:
    require(up is not None and down is not None, "it takes a whole MLP, and a linear stays outside this op")
    require(up_bias is not None and same_shape(up_bias.shape, up.shape[:1]), "the epilogue needs a bias of one row")
    require_on_gpu(x, up, up_bias)
    require(x.dtype in (torch.float16, torch.bfloat16), f"it takes no {dtype_name(x.dtype)}")
    require(x.dim() >= 2 and up.dim() == 2, "it takes matrices, not vectors")
    require(not torch.is_autocast_enabled("cuda"), "autocast does not reach inside it")


def _run(x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor | None) -> Tensor:
    return ops.linear(gpu_linear_gelu(x, up, up_bias), down, down_bias)


KERNELS = [Epilogue(NAME, ops.gelu_mlp, _run, _check)]
