"""norm(x) * (1 + scale) + shift, per sample or per token."""

from torch import Tensor

from rewriter import ops
from rewriter.extend import Anything, Match, Number, Operand, Rule, aten, call, require

from .conditions import require_per_channel

x, scale, shift, eps = Operand("x"), Operand("scale"), Operand("shift"), Number("eps")
weight, bias = Operand("weight") | None, Operand("bias") | None
layer_norm = call(aten.layer_norm.default, x, Anything("shape"), weight, bias, eps, Anything("cudnn"))
norm = layer_norm | call(ops.rms_norm, x, weight, eps).named("rms")


class ModulatedNorm(Rule):
    op = ops.modulated_norm
    pattern = norm * (Number("one") + scale) + shift | norm + norm * scale + shift

    def check(self, m: Match) -> None:
        require(m.one in (1, None), f"the scale is added to {m.one}, not to 1")
        if m.rms is None:
            require(len(m.shape) == 1, f"the norm is over the last {len(m.shape)} axes, not only the last")
        require_per_channel("the scale", m.scale, m.x)
        require_per_channel("the shift", m.shift, m.x)

    def result(self, m: Match) -> Tensor:
        return ops.modulated_norm(m.x, m.scale, m.shift, m.weight, m.bias, m.eps, m.rms is not None)
