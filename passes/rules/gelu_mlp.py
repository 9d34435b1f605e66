"""linear(gelu(linear(x))), with the tanh form of GELU, called or written out."""

import operator
from typing import Any

from torch import Tensor
from torch.fx import Node

from rewriter import ops
from rewriter.extend import (
    Exact,
    Found,
    Match,
    Rule,
    Through,
    arguments,
    aten,
    is_cast,
    is_reshape,
    require,
    same_shape,
    value,
)
from rewriter.ir.refusal import Unlike

from ..patterns.activations import Elementwise
from ..patterns.conditions import Where
from ..patterns.linears import Linear, feeds_linears, linears_in_sum, real_users

_SLICES = (
    aten.chunk,
    aten.narrow,
    aten.select,
    aten.slice,
    aten.split,
    aten.split_with_sizes,
    aten.tensor_split,
    aten.unbind,
)


def _regroups_rows(term: Any) -> bool:
    return is_reshape(term) and same_shape(value(term).shape[-1:], value(term.args[0]).shape[-1:])


up, down = Linear("up"), Linear("down")
activated = Elementwise(Through(_regroups_rows, up.of(Exact("x"))), "activation")
adapted = Where(lambda term: bool(linears_in_sum(term)), Exact("hidden"))


def _require_tanh_gelu(m: Match) -> None:
    if m.activation.name == "gelu":
        raise Unlike("the GELU is the erf form, which is another function than tanh GELU")
    require(m.activation.name == "gelu_tanh", "the activation is close to tanh GELU, but not the same function")


class GeluMLP(Rule):
    op = ops.gelu_mlp
    pattern = down.of(Through(_regroups_rows, activated))

    def resembles(self, m: Match) -> bool:
        return m.activation.is_close_to("gelu_tanh") and up.is_layer(m) and down.is_layer(m)

    def anchor(self, m: Match) -> Node:
        return m.activation.node  # an adapter moves the linears

    def check(self, m: Match) -> None:
        _require_tanh_gelu(m)
        parameters = [x for x in (*up.parameters(m), *down.parameters(m)) if x is not None]
        require(len({x.dtype for x in parameters}) == 1, "the weights and biases have different dtypes")
        require(same_shape(m.x.shape[:-1], m.out.shape[:-1]), "the rows are regrouped between the two linears")

    def result(self, m: Match) -> Tensor:
        return ops.gelu_mlp(m.x, *up.parameters(m), *down.parameters(m))


def _is_joined_for_a_linear(node: Node) -> bool:
    joins = [user for user in real_users(node) if user.target == aten.cat.default]
    is_by_channel = all(arguments(join)["dim"] in (-1, value(join).dim() - 1) for join in joins)
    return len(joins) == len(real_users(node)) and is_by_channel and all(map(feeds_linears, joins))


class JoinedGeluMLP(GeluMLP):
    """An MLP whose second linear also takes something else, such as attention's result, and so stays outside."""

    pattern = Where(_is_joined_for_a_linear, activated | Elementwise(adapted, "activation"))

    def resembles(self, m: Match) -> bool:
        return m.activation.name == "gelu_tanh" and ("hidden" in m or up.is_layer(m))

    def check(self, m: Match) -> None:
        require("hidden" in m or same_shape(m.x.shape[:-1], m.out.shape[:-1]), "the rows are regrouped before GELU")

    def result(self, m: Match) -> Tensor:
        first = (m.hidden, None, None) if "hidden" in m else (m.x, *up.parameters(m))
        return ops.gelu_mlp(*first, None, None)


def _is_part_of_a_linear(term: Any) -> bool:
    is_sliced = False
    while (is_slice := getattr(term.target, "overloadpacket", None) in _SLICES) or (
        is_cast(term) or is_reshape(term) or term.target is operator.getitem
    ):
        is_sliced, term = is_sliced or is_slice, term.args[0]
    layers = (Match(value(dict(found.bound))) for found in up.of(Exact("x")).match(term, Found()))
    return is_sliced and (bool(linears_in_sum(term)) or any(map(up.is_layer, layers)))


class SlicedGeluMLP(Rule):
    """An MLP whose first linear also makes something else, such as queries and keys. The GELU alone is the op."""

    op = ops.gelu_mlp
    pattern = Where(
        lambda term: feeds_linears(term) or _is_joined_for_a_linear(term),
        Elementwise(Where(_is_part_of_a_linear, Exact("hidden")), "activation"),
    )

    def resembles(self, m: Match) -> bool:
        return m.activation.is_close_to("gelu_tanh")

    def check(self, m: Match) -> None:
        _require_tanh_gelu(m)

    def result(self, m: Match) -> Tensor:
        return ops.gelu_mlp(m.hidden, None, None, None, None)
