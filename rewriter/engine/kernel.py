"""A kernel: one way to run an op on a platform."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from rewriter.engine.edit import replace
from rewriter.engine.nodes import arguments, value
from rewriter.engine.op import Op
from rewriter.engine.refusal import Refusal
from rewriter.torch_internals import OpOverload

PLAIN = "plain"


def _always(*args: Any) -> None:
    pass


@dataclass(frozen=True)
class Kernel:
    """The functions take the op's arguments. The two checks get fake tensors, and decline through `require`."""

    name: str
    op: Op | OpOverload
    run: Callable[..., Any] | None  # None in a preview on a machine that lacks the platform's packages
    check: Callable[..., None] = _always  # its contract
    worthwhile: Callable[..., None] = _always  # a preference, which a user's choice of this kernel overrides
    approximation: str = ""  # how it differs from the op; it is then used only when asked for by name

    @property
    def target(self) -> OpOverload:
        return self.op.target if isinstance(self.op, Op) else self.op

    @property
    def op_name(self) -> str:
        return self.op.name if isinstance(self.op, Op) else self.op.__name__.partition(".")[0]

    def concerns(self, node: Node) -> bool:
        return node.target == self.target

    def apply(self, node: Node) -> None:
        """Replaces the node, or refuses."""
        args = list(arguments(node).values())
        self.check(*value(args))
        self.worthwhile(*value(args))
        if self.run:
            replace(node, self.run, *args)

    def chosen(self) -> "Kernel":
        return dataclasses.replace(self, worthwhile=_always)

    def declining(self, refusal: Refusal) -> "Kernel":
        def decline(*args: Any) -> None:
            raise type(refusal)(refusal.reason)

        return _Declining(self.name, self.op, None, decline, original=self)


@dataclass(frozen=True, kw_only=True)
class _Declining(Kernel):
    original: Kernel

    def concerns(self, node: Node) -> bool:
        return self.original.concerns(node)
