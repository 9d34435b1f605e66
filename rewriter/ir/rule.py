"""A rule: a pattern, conditions and a result."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch import Tensor
from torch.fx import Node

from rewriter.ir.kernel import Kernel
from rewriter.ir.passes import Stage
from rewriter.ir.pattern import Pattern
from rewriter.ops.op import Op


class Match:
    """What the pattern's variables stand for: fake tensors and constants, or None in a branch not taken.

    `out` is the value that is being replaced. A name that is not among `variables`, if they are known, is an error.
    """

    def __init__(self, values: Mapping[str, Any], variables: Collection[str] | None = None) -> None:
        self._values, self._variables = values, variables

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name not in vars(self).get("_values", ()):
            raise AttributeError(name)
        if name not in self._values and self._variables is not None and name not in self._variables:
            raise AttributeError(f"the pattern has no variable {name!r}; it has: {', '.join(sorted(self._variables))}")
        return self._values.get(name)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)


class Rule(ABC):
    """Recognizes a subgraph as an op. The engine checks for other users, writes, dtype and shape."""

    op: Op
    pattern: Pattern
    stage = Stage.RECOGNIZE
    also_replaces: Sequence[str] = ()  # named parts of the pattern that are further results of the op
    kernels: Mapping[str, Sequence[Kernel]] = MappingProxyType({})  # by platform, tried before its own

    def resembles(self, m: Match) -> bool:
        """False for ordinary arithmetic that happens to fit the pattern. That is no near miss."""
        return True

    def anchor(self, m: Match) -> Node | None:
        """A node that stays where it is when the code around it changes, so that the site still counts once."""
        return None

    def check(self, m: Match) -> None:  # noqa: B027 (a rule need not have conditions)
        """Calls `require(condition, reason)`. A reason is shown to the user as a near miss."""

    @abstractmethod
    def result(self, m: Match) -> Tensor | Sequence[Tensor]:
        """The replacement, as ordinary PyTorch that calls the op; then those of `also_replaces`."""


class Fusion(Rule):
    """Recognizes a group of ops as one larger op. It is applied when lowering, and only if a kernel takes it.

    The members still count as the sites that they were, and a refusal shows as a kernel that declined them.
    """

    stage = Stage.LOWER

    @abstractmethod
    def arguments(self, m: Match) -> Sequence[Any]:
        """The op's arguments. The op returns the replacement, unless it is in `also_replaces`, and then those."""

    def result(self, m: Match) -> Tensor | Sequence[Tensor]:
        return self.op(*self.arguments(m))


def name_of(rule: Rule) -> str:
    """A rule's name in messages: its class and its op, either of which `disable=` takes."""
    return f"{type(rule).__name__} for {rule.op.name}"
