"""`F.normalize(x, dim=1) * scale * gamma + bias`, with or without SiLU after it."""

from typing import Any

from torch import Tensor

from rewriter import ops
from rewriter.extend import Anything, Match, Number, Operand, Rule, Through, aten, call, require, same_shape

x, weight, eps = Operand("x"), Operand("weight"), Number("eps")
length = call(aten.linalg_vector_norm.default, x, Number("order"), Anything("axes"), True)
at_least = call(aten.clamp_min.default, length, eps) | call(aten.clamp.default, length, eps, None)


def _is_expansion(term: Any) -> bool:
    return getattr(term, "target", None) in (aten.expand_as.default, aten.expand.default)


unit = x / Through(_is_expansion, at_least)
weighted = unit * Number("scale") * weight | unit * weight
normed = weighted + 0 | weighted + Operand("bias") | weighted


def _is_by_channel(tensor: Tensor, x: Tensor) -> bool:
    shape = [x.size(1), *[1] * (x.dim() - 2)]
    return tensor.is_floating_point() and any(same_shape(tensor.shape, wanted) for wanted in (shape, [1, *shape]))


class ChannelRMSNorm(Rule):
    op = ops.channel_rms_norm
    pattern = call(aten.silu.default, normed).named("silu") | normed

    def resembles(self, m: Match) -> bool:
        return m.x.dim() > 2 and m.x.is_floating_point() and _is_by_channel(m.weight, m.x)

    def check(self, m: Match) -> None:
        require(m.order == 2, f"the length is the norm of order {m.order}, not 2")
        require([axis % m.x.dim() for axis in m.axes or ()] == [1], "the length is not taken along axis 1 alone")
        require(m.bias is None or _is_by_channel(m.bias, m.x), "the bias does not run along axis 1")

    def result(self, m: Match) -> Tensor:
        scale = 1.0 if m.scale is None else float(m.scale)
        return ops.channel_rms_norm(m.x, m.weight, m.bias, scale, float(m.eps), "silu" in m)
