"""x + gate * y. It runs last, on what the other rules have left, and leaves their near misses alone."""

from torch import Tensor

from rewriter import ops
from rewriter.extend import Anything, Match, Number, Operand, Rule, aten, broadcasts_to, call, same_shape

# A sum of two products is a rotation or a blend; a product with a norm or with `1 + scale` is a modulation.
product = Operand("a") * Operand("b")
layer_norm = call(aten.layer_norm.default, *map(Anything, "abcdef"))
rms_norm = call(ops.rms_norm, *map(Anything, "abc")) | call(aten.rms_norm.default, *map(Anything, "abcd"))
gain = Number("a") + Anything("b")
gate = Operand("gate").unless(gain | layer_norm | rms_norm)


class GatedResidual(Rule):
    op = ops.gated_residual
    pattern = Operand("x").unless(product) + gate * Operand("y").unless(gain | layer_norm)

    def resembles(self, m: Match) -> bool:
        are_floats = all(x.is_floating_point() for x in (m.x, m.gate, m.y))
        is_residual = m.x.dim() > 1 and same_shape(m.x.shape, m.y.shape)
        return are_floats and is_residual and m.gate.dim() > 0 and broadcasts_to(m.gate, m.y)

    def result(self, m: Match) -> Tensor:
        return ops.gated_residual(m.x, m.gate, m.y)
