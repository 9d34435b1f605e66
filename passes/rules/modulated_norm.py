"""norm(x) * (1 + scale) + shift, per sample or per token."""

from torch import Tensor

from rewriter import ops
from rewriter.extend import Anything, Match, Number, Operand, Rule, aten, call, require, same_shape

from ..patterns.conditions import require_per_channel
from ..patterns.reductions import Reduction

x, scale, shift, eps = Operand("x"), Operand("scale"), Operand("shift"), Number("eps")
weight, bias = Operand("weight") | None, Operand("bias") | None
layer_norm = call(aten.layer_norm.default, x, Anything("shape"), weight, bias, eps, Anything("cudnn"))
mean, variance = Reduction("mean"), Reduction("variance")
centred = x - (mean.mean(x) | mean.of_var_mean(x, 1))
unit = centred / call(aten.sqrt.default, variance.variance(x, centred) + eps)
bare = call(aten.layer_norm.default, x, Anything("shape"), None, None, eps, Anything("cudnn")) | unit
written = unit | bare * Operand("weight") | bare * Operand("weight") + Operand("bias")
norm = layer_norm | call(ops.rms_norm, x, weight, eps).named("rms") | written


class ModulatedNorm(Rule):
    op = ops.modulated_norm
    pattern = norm * (Number("one") + scale) + shift | norm + norm * scale + shift

    def check(self, m: Match) -> None:
        require(m.one in (1, None), f"the scale is added to {m.one}, not to 1")
        if "mean_axes" in m:
            mean.check(m, m.x)
            variance.check(m, m.x)
        elif "rms" not in m:
            require(len(m.shape) == 1, f"the norm is over the last {len(m.shape)} axes, not only the last")
        for name, affine in (("weight", m.weight), ("bias", m.bias)):
            require(affine is None or same_shape(affine.shape, m.x.shape[-1:]), f"the norm's {name} is not one row")
        require_per_channel("the scale", m.scale, m.x)
        require_per_channel("the shift", m.shift, m.x)

    def result(self, m: Match) -> Tensor:
        return ops.modulated_norm(m.x, m.scale, m.shift, m.weight, m.bias, float(m.eps), "rms" in m)
