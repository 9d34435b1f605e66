"""The GELU of an MLP whose linears have adapters, such as LoRA, or quantized weights."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.fx import Node

from rewriter import ops
from rewriter.extend import Exact, Found, Match, Pattern, Rule, aten, is_cast, is_conversion, is_reshape, value

from ..patterns.activations import Elementwise

_LINEARS = (aten.linear.default, aten.mm.default, aten.addmm.default)


class _BetweenAdapters(Pattern):
    """A value that comes from a linear and goes to linears alone, where one side is more than a plain linear."""

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        users = _users(term)
        if users and all(user.target in _LINEARS for user in users):
            for inner in Elementwise(Exact("hidden"), "activation").match(term, found):
                sources = _linears_in_sum(inner.bound["hidden"])
                if sources and (len(sources + users) > 2 or any(map(_is_quantized, sources + users))):
                    yield inner


def _users(node: Node) -> list[Node]:
    return [x for user in node.users for x in (_users(user) if is_cast(user) or is_reshape(user) else [user])]


def _linears_in_sum(term: Any, depth: int = 8) -> list[Node]:
    target = getattr(term, "target", None)
    if depth and (is_cast(term) or is_reshape(term) or target in (aten.add.Tensor, aten.mul.Tensor)):
        return [linear for arg in term.args[:2] for linear in _linears_in_sum(arg, depth - 1)]
    return [term] if target in _LINEARS else []


def _is_quantized(linear: Node) -> bool:
    return any(is_conversion(arg) and value(arg.args[0]).element_size() == 1 for arg in linear.all_input_nodes)


class AdaptedGeluMLP(Rule):
    """The linears stay as they are, and the op is the activation alone."""

    op = ops.gelu_mlp
    pattern = _BetweenAdapters()

    def resembles(self, m: Match) -> bool:
        return m.activation.name == "gelu_tanh"

    def result(self, m: Match) -> Tensor:
        return ops.gelu_mlp(m.hidden, None, None, None, None)
