"""linear(gelu(linear(x))), with the tanh form of GELU."""

from torch import Tensor

from rewriter import ops
from rewriter.extend import Anything, Exact, Match, Rule, aten, call, require

hidden = call(aten.linear.default, Exact("x"), Exact("up"), Anything("up_bias"))
activated = call(aten.gelu.default, hidden, Anything("approximate"))


class GeluMLP(Rule):
    op = ops.gelu_mlp
    pattern = call(aten.linear.default, activated, Exact("down"), Anything("down_bias"))

    def check(self, m: Match) -> None:
        require(m.approximate == "tanh", "the GELU is the erf form, which is another function than tanh GELU")
        require(m.up.dtype == m.down.dtype, "the two linears have different dtypes")

    def result(self, m: Match) -> Tensor:
        return ops.gelu_mlp(m.x, m.up, m.up_bias, m.down, m.down_bias)
