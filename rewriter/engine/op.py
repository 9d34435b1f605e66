"""An op: a plain PyTorch function that stays one node in a traced graph."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, ClassVar

import torch

_LIBRARY = torch.library.Library("rewriter", "FRAGMENT")


class Op:
    """Decorates an annotated function. The function is the op's meaning; kernels only run it faster."""

    _by_target: ClassVar[dict[Any, "Op"]] = {}

    def __init__(self, plain: Callable[..., Any]) -> None:
        self.plain = plain
        self.name = plain.__name__
        # Two ops may share a name, as when a notebook cell runs twice; torch's names must be unique.
        namesakes = sum(op.name == self.name for op in self._by_target.values())
        unique = f"{self.name}_v{namesakes + 1}" if namesakes else self.name
        _LIBRARY.define(unique + torch.library.infer_schema(plain, mutates_args=()))
        _LIBRARY.impl(unique, plain, "CompositeImplicitAutograd")
        self.target = getattr(torch.ops.rewriter, unique).default
        self._by_target[self.target] = self
        update_wrapper(self, plain)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.target(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.name  # copied and pickled by reference, like the function that it decorates

    @classmethod
    def of(cls, node: torch.fx.Node) -> "Op | None":
        return cls._by_target.get(node.target)
