"""linear(gelu(linear(x))), with the tanh form of GELU, called or written out."""

from torch import Tensor

from rewriter import ops
from rewriter.extend import Anything, Exact, Match, Rule, aten, call, require

from .curves import Elementwise

hidden = call(aten.linear.default, Exact("x"), Exact("up"), Anything("up_bias"))


class GeluMLP(Rule):
    op = ops.gelu_mlp
    pattern = call(aten.linear.default, Elementwise(hidden, "curve"), Exact("down"), Anything("down_bias"))

    def resembles(self, m: Match) -> bool:
        return m.curve.is_close_to("gelu_tanh")

    def check(self, m: Match) -> None:
        require(m.curve.name != "gelu", "the GELU is the erf form, which is another function than tanh GELU")
        require(m.curve.name == "gelu_tanh", "the activation is close to tanh GELU, but not the same function")
        require(m.up.dtype == m.down.dtype, "the two linears have different dtypes")

    def result(self, m: Match) -> Tensor:
        return ops.gelu_mlp(m.x, m.up, m.up_bias, m.down, m.down_bias)
