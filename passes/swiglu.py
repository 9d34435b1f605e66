"""activation(gate) * up, with SiLU or GELU. The gate is whichever operand goes through the activation."""

import torch
from torch import Tensor

from rewriter import ops
from rewriter.extend import Exact, Match, Operand, Rule, aten, call, same_shape

from .curves import Elementwise

gate, up = Operand("gate"), Exact("up")


def _activation(m: Match) -> str | None:
    return m.curve.name if "curve" in m else "silu"


class SwiGLU(Rule):
    op = ops.swiglu
    pattern = Elementwise(gate, "curve") * up | gate * call(aten.sigmoid.default, gate) * up

    def resembles(self, m: Match) -> bool:
        return m.up.is_floating_point() and _activation(m) is not None and same_shape(m.gate.shape, m.up.shape)

    def result(self, m: Match) -> Tensor:
        return ops.swiglu(m.gate.to(torch.promote_types(m.gate.dtype, m.up.dtype)), m.up, _activation(m))
