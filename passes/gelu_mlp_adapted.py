"""The GELU of an MLP whose linears have adapters, such as LoRA."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from rewriter import ops
from rewriter.extend import (
    Exact,
    Found,
    Match,
    Pattern,
    Rule,
    aten,
    is_cast,
)

from .curves import Elementwise


class _BetweenAdapters(Pattern):
    """A value that comes from a linear and goes to linears alone, where one side has an adapter such as LoRA."""

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        users = [user for direct in term.users for user in (direct.users if is_cast(direct) else [direct])]
        if users and all(user.target == aten.linear.default for user in users):
            for inner in Elementwise(Exact("hidden"), "curve").match(term, found):
                if (linears := _linears_in_sum(inner.bound["hidden"])) and linears + len(users) > 2:
                    yield inner


def _linears_in_sum(term: Any, depth: int = 8) -> int:
    target = getattr(term, "target", None)
    if depth and (is_cast(term) or target in (aten.add.Tensor, aten.mul.Tensor)):
        return sum(_linears_in_sum(arg, depth - 1) for arg in term.args[:2])
    return int(target == aten.linear.default)


class AdaptedGeluMLP(Rule):
    """The linears stay as they are, and the op is the activation alone."""

    op = ops.gelu_mlp
    pattern = _BetweenAdapters()

    def resembles(self, m: Match) -> bool:
        return m.curve.name == "gelu_tanh"

    def result(self, m: Match) -> Tensor:
        return ops.gelu_mlp(m.hidden, None, None, None, None)
