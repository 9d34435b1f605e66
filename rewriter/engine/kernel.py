"""A kernel: one way to run an op on a platform."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rewriter.engine.op import Op
from rewriter.torch_internals import OpOverload

PLAIN = "plain"


@dataclass(frozen=True)
class Kernel:
    """`run` and `check` take the op's arguments. `check` gets fake tensors, and declines through `require`."""

    name: str
    op: Op | OpOverload
    run: Callable[..., Any]
    check: Callable[..., None] = lambda *args: None

    @property
    def target(self) -> OpOverload:
        return self.op.target if isinstance(self.op, Op) else self.op
