# Stack, lowered by rewriter. Shapes are those of the traced call.
import operator

import torch

from rewriter import ops
from rewriter.platforms import registry  # defines the kernels' operators

aten = torch.ops.aten


# blocks.[0-2]
def blocks(
    x,  # float32[2, 16]
    norm_weight,  # float32[16]
    mlp_0_weight,  # float32[32, 16]
    mlp_0_bias,  # float32[32]
    mlp_2_weight,  # float32[16, 32]
    mlp_2_bias,  # float32[16]
):
    # toys.py:15 norm
    pow = aten.pow.Tensor_Scalar(x, 2)  # float32[2, 16]
    mean = aten.mean.dim(pow, [-1], True)  # float32[2, 1]
    add = aten.add.Tensor(mean, 1e-06)  # float32[2, 1]
    rsqrt = aten.rsqrt(add)  # float32[2, 1]
    mul = aten.mul.Tensor(x, rsqrt)  # float32[2, 16]
    mul_1 = aten.mul.Tensor(mul, norm_weight)  # float32[2, 16]
    # toys.py:25 mlp.2
    cpu_linear = torch.ops.rewriter.cpu_linear(mul_1, mlp_0_weight, mlp_0_bias, True, 'onednn')  # float32[2, 32]
    cpu_linear_1 = torch.ops.rewriter.cpu_linear(cpu_linear, mlp_2_weight, mlp_2_bias, False, 'onednn')  # float32[2, 16]
    # toys.py:25
    add_1 = aten.add.Tensor(x, cpu_linear_1)  # float32[2, 16]
    return [add_1]


# final
def final(
    x,  # float32[2, 16]
    weight,  # float32[16]
):
    # toys.py:15
    pow = aten.pow.Tensor_Scalar(x, 2)  # float32[2, 16]
    mean = aten.mean.dim(pow, [-1], True)  # float32[2, 1]
    add = aten.add.Tensor(mean, 1e-06)  # float32[2, 1]
    rsqrt = aten.rsqrt(add)  # float32[2, 1]
    mul = aten.mul.Tensor(x, rsqrt)  # float32[2, 16]
    mul_1 = aten.mul.Tensor(mul, weight)  # float32[2, 16]
    return [mul_1]
