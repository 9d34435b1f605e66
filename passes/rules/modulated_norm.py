"""norm(x) * (1 + scale) + shift, per sample or per token. The shift may be missing."""

from torch import Tensor
from torch.fx import Node

from rewriter import ops
from rewriter.extend import Anything, Match, Number, Operand, Rule, aten, call, is_cast, require, same_shape, same_size

from ..patterns.conditions import Where, require_per_channel
from ..patterns.reductions import Reduction

_SUMS = (aten.add.Tensor, aten.add_.Tensor, aten.sub.Tensor)
x, scale, shift, eps = Operand("x"), Operand("scale"), Operand("shift"), Number("eps")
weight, bias = Operand("weight") | None, Operand("bias") | None
layer_norm = call(aten.layer_norm.default, x, Anything("shape"), weight, bias, eps, Anything("cudnn"))
mean, variance = Reduction("mean"), Reduction("variance")
centre = mean.mean(x) | mean.of_var_mean(x, 1)
unit = (x - centre) / call(aten.sqrt.default, variance.variance(x, centre) + eps)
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
        if m.shift is not None:
            require_per_channel("the shift", m.shift, m.x)

    def result(self, m: Match) -> Tensor:
        return ops.modulated_norm(m.x, m.scale, m.shift, m.weight, m.bias, float(m.eps), "rms" in m)


def _is_added_to(node: Node) -> bool:
    return any(_is_added_to(user) if is_cast(user) else user.target in _SUMS for user in node.users)


class ScaledNorm(ModulatedNorm):
    """A modulated norm without a shift. It gets zeros for one, so that every kernel and fusion takes it."""

    pattern = Where(lambda term: not _is_added_to(term), norm * (Number("one") + scale) | norm + norm * scale)

    def resembles(self, m: Match) -> bool:
        return m.scale.dim() > 1 and m.one in (1, None)  # a single row is the norm's own weight

    def result(self, m: Match) -> Tensor:
        is_per_token = m.scale.dim() > 2 and not same_size(m.scale.size(-2), 1)
        zeros = m.scale.new_zeros([1] * (m.scale.dim() - 1) + [m.x.size(-1)] if is_per_token else m.scale.shape)
        return ops.modulated_norm(m.x, m.scale, zeros, m.weight, m.bias, float(m.eps), "rms" in m)
