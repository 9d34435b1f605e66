"""linear(gelu(linear(x))), with the tanh form of GELU, called or written out."""

from typing import Any

from torch import Tensor
from torch.fx import Node

from rewriter import ops
from rewriter.extend import Exact, Match, Rule, Through, is_reshape, require, same_shape, value

from ..patterns.activations import Elementwise
from ..patterns.linears import Linear


def _regroups_rows(term: Any) -> bool:
    return is_reshape(term) and same_shape(value(term).shape[-1:], value(term.args[0]).shape[-1:])


up, down = Linear("up"), Linear("down")
activated = Elementwise(Through(_regroups_rows, up.of(Exact("x"))), "activation")


class GeluMLP(Rule):
    op = ops.gelu_mlp
    pattern = down.of(Through(_regroups_rows, activated))

    def resembles(self, m: Match) -> bool:
        return m.activation.is_close_to("gelu_tanh") and up.is_layer(m) and down.is_layer(m)

    def anchor(self, m: Match) -> Node:
        return m.activation.node  # an adapter moves the linears

    def check(self, m: Match) -> None:
        require(m.activation.name != "gelu", "the GELU is the erf form, which is another function than tanh GELU")
        require(m.activation.name == "gelu_tanh", "the activation is close to tanh GELU, but not the same function")
        parameters = [x for x in (*up.parameters(m), *down.parameters(m)) if x is not None]
        require(len({x.dtype for x in parameters}) == 1, "the weights and biases have different dtypes")
        require(same_shape(m.x.shape[:-1], m.out.shape[:-1]), "the rows are regrouped between the two linears")

    def result(self, m: Match) -> Tensor:
        return ops.gelu_mlp(m.x, *up.parameters(m), *down.parameters(m))
