"""activation(gate) * up, with SiLU or GELU. The gate is whichever operand goes through the activation."""

from functools import reduce

import torch
from torch import Tensor

from rewriter import ops
from rewriter.extend import Exact, Match, Operand, Rule, aten, call, same_shape, value

from ..patterns.activations import Elementwise

gate, up = Operand("gate"), Exact("up")


def _activation(m: Match) -> str | None:
    return m.activation.name if "activation" in m else "silu"


class SwiGLU(Rule):
    op = ops.swiglu
    pattern = Elementwise(gate, "activation") * up | gate * call(aten.sigmoid.default, gate).named("sigmoid") * up

    def resembles(self, m: Match) -> bool:
        return m.up.is_floating_point() and _activation(m) is not None and same_shape(m.gate.shape, m.up.shape)

    def result(self, m: Match) -> Tensor:
        activated = value(m.activation.node) if "activation" in m else m.sigmoid
        dtype = reduce(torch.promote_types, (x.dtype for x in (m.gate, m.up, activated)))
        return ops.swiglu(m.gate.to(dtype), m.up, _activation(m))
