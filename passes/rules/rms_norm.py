"""x / sqrt(mean(x²) + eps), with or without a weight."""

import torch
from torch import Tensor

from rewriter import ops
from rewriter.extend import Anything, Match, Number, Operand, Rule, aten, call, require

from ..patterns.conditions import require_floating, require_per_channel
from ..patterns.reductions import Reduction

# A norm of `y - mean(y)` is a LayerNorm.
x = Operand("x").unless(Operand("y") - Reduction("centre").mean(Operand("y")))
weight, mean = Operand("weight"), Reduction("mean")
root = call(aten.sqrt.default, mean.kept(mean.mean_square(x) + Number("eps") | mean.mean_square(x)))
normed = x * mean.kept(call(aten.reciprocal.default, mean.kept(root)))


class RMSNorm(Rule):
    op = ops.rms_norm
    pattern = normed * weight | normed

    def check(self, m: Match) -> None:
        mean.check(m, m.x)
        if m.weight is not None:
            require(m.weight.dim() == 1, "the weight has more than one axis")
            require_per_channel("the weight", m.weight, m.x)

    def result(self, m: Match) -> Tensor:
        return ops.rms_norm(m.x, m.weight, float(m.eps or 0))


class StockRMSNorm(Rule):
    """`F.rms_norm` and `nn.RMSNorm`."""

    op = ops.rms_norm
    pattern = call(
        aten.rms_norm.default, Operand("x").named("input"), Anything("shape"), weight | None, Anything("eps")
    )

    def check(self, m: Match) -> None:
        require_floating("the input", m.x)
        require(len(m.shape) == 1, f"the norm is over the last {len(m.shape)} axes, not only the last")

    def result(self, m: Match) -> Tensor:
        default = torch.finfo(torch.promote_types(m.input.dtype, torch.float32)).eps
        return ops.rms_norm(m.x, m.weight, default if m.eps is None else m.eps)
