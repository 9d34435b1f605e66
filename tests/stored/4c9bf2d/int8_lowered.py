# Stack, lowered by rewriter. Shapes are those of the traced call.
import operator

import torch

from rewriter import ops
from rewriter.platforms import registry  # defines the kernels' operators

aten = torch.ops.aten


# blocks.[0-2]
def blocks(
    x,  # float32[40, 32]
    norm_weight,  # float32[32]
    mlp_0_weight,  # float32[64, 32]
    mlp_0_bias,  # float32[64]
    mlp_2_weight,  # float32[32, 64]
    mlp_2_bias,  # float32[32]
):
    # toys.py:25 mlp.2
    eight_bit_linears = torch.ops.rewriter.eight_bit_linears(x, [None, None, norm_weight, None], 1e-06, True, [mlp_0_weight], [mlp_0_bias], [True], 'plain', 'int8')  # (float32[40, 64]); kernel: int8
    getitem = eight_bit_linears[0]  # float32[40, 64]
    eight_bit_linears_1 = torch.ops.rewriter.eight_bit_linears(getitem, [], 0.0, False, [mlp_2_weight], [mlp_2_bias], [False], 'plain', 'int8')  # (float32[40, 32])
    getitem_1 = eight_bit_linears_1[0]  # float32[40, 32]
    # toys.py:25
    add = aten.add.Tensor(x, getitem_1)  # float32[40, 32]
    return [add]


# final
def final(
    x,  # float32[40, 32]
    weight,  # float32[32]
):
    # toys.py:15
    pow = aten.pow.Tensor_Scalar(x, 2)  # float32[40, 32]
    mean = aten.mean.dim(pow, [-1], True)  # float32[40, 1]
    add = aten.add.Tensor(mean, 1e-06)  # float32[40, 1]
    rsqrt = aten.rsqrt(add)  # float32[40, 1]
    mul = aten.mul.Tensor(x, rsqrt)  # float32[40, 32]
    mul_1 = aten.mul.Tensor(mul, weight)  # float32[40, 32]
    return [mul_1]
