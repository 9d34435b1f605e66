"""The GELU of an MLP whose linears have adapters, such as LoRA, or quantized weights."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.fx import Node

from rewriter import ops
from rewriter.extend import Exact, Found, Match, Pattern, Rule, is_conversion, value

from ..patterns.activations import Elementwise
from ..patterns.linears import feeds_linears, is_quantized_product, linears_in_sum, real_users


class _BetweenAdapters(Pattern):
    """A value that comes from a linear and goes to linears alone, where one side is more than a plain linear."""

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        if feeds_linears(term):
            users = real_users(term)
            for inner in Elementwise(Exact("hidden"), "activation").match(term, found):
                sources = linears_in_sum(inner.bound["hidden"])
                if sources and (len(sources + users) > 2 or any(map(_is_quantized, sources + users))):
                    yield inner


def _is_quantized(linear: Node) -> bool:
    is_widened = any(is_conversion(x) and value(x.args[0]).element_size() == 1 for x in linear.all_input_nodes)
    return is_widened or is_quantized_product(linear)


class AdaptedGeluMLP(Rule):
    """The activation alone becomes the op, and the linears stay as they are."""

    op = ops.gelu_mlp
    pattern = _BetweenAdapters()

    def resembles(self, m: Match) -> bool:
        return m.activation.name == "gelu_tanh"

    def result(self, m: Match) -> Tensor:
        return ops.gelu_mlp(m.hidden, None, None, None, None)
