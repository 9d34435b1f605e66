"""activation(gate) * up, with SiLU or GELU. The gate is whichever operand goes through the activation."""

import torch
from torch import Tensor

from rewriter import ops
from rewriter.extend import Exact, Match, Operand, Rule, same_shape

from .curves import Elementwise


class SwiGLU(Rule):
    op = ops.swiglu
    pattern = Elementwise(Operand("gate"), "curve") * Exact("up")

    def resembles(self, m: Match) -> bool:
        return m.up.is_floating_point() and m.curve.name is not None and same_shape(m.gate.shape, m.up.shape)

    def result(self, m: Match) -> Tensor:
        return ops.swiglu(m.gate.to(torch.promote_types(m.gate.dtype, m.up.dtype)), m.up, m.curve.name)
