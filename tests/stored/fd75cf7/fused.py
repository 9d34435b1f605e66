# Stack, fused by rewriter. Shapes are those of the traced call.
import operator

import torch

from rewriter import ops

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
    rms_norm = ops.rms_norm(x, norm_weight, 1e-06)  # float32[2, 16]; kernel: plain
    # toys.py:25 mlp.2
    gelu_mlp = ops.gelu_mlp(rms_norm, mlp_0_weight, mlp_0_bias, mlp_2_weight, mlp_2_bias)  # float32[2, 16]; kernel: plain
    # toys.py:25
    add = aten.add.Tensor(x, gelu_mlp)  # float32[2, 16]
    return [add]


# final
def final(
    x,  # float32[2, 16]
    weight,  # float32[16]
):
    # toys.py:15
    rms_norm = ops.rms_norm(x, weight, 1e-06)  # float32[2, 16]; kernel: plain
    return [rms_norm]
