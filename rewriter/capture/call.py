"""One call of a region, as Dynamo's backend and the compiled graphs get to know it."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from torch import nn

from rewriter.engine.step import Step
from rewriter.measure.pace import Outgrown, activations
from rewriter.plan.graph import Plan
from rewriter.torch_internals import pytree


@dataclass
class Call:
    path: str
    module: nn.Module
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    needs_a_match: bool  # it is compiled only if there is something to rewrite
    is_repeated: bool  # other blocks are likely to get some of the same arguments
    size: int  # the activations among its arguments
    step: Step | None = None
    in_pieces: bool = False
    is_outdated: bool = False  # one of its pieces has to be compiled again
    outgrown: Outgrown | None = None  # what one of its pieces has asked for
    graphs: list[Plan] = field(default_factory=list)  # those that ran, in order
    compiled: bool = False

    def names(self) -> dict[int, str]:
        """What the model's author calls each submodule, weight and argument, by `id`."""
        module = self.module
        named = [*module.named_modules(), *module.named_parameters(), *module.named_buffers()]
        code = getattr(self.forward, "__code__", None)
        positional = zip(code.co_varnames[1 : code.co_argcount] if code else (), self.args, strict=False)
        for name, argument in (*positional, *self.kwargs.items()):
            items = enumerate(argument) if isinstance(argument, tuple | list) else ()
            named += [(name, argument), *((f"{name}.{index}", item) for index, item in items)]
        return {id(thing): name for name, thing in reversed(named)}

    def source(self) -> str:
        code = getattr(inspect.unwrap(type(self.module).forward), "__code__", Call.source.__code__)
        return f"{code.co_filename}:{code.co_firstlineno}"


def size_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Some models pass their tensors in a dataclass."""
    leaves = pytree.tree_leaves((args, kwargs))
    return activations(leaves) + sum(
        activations(getattr(x, "__dict__", {}).values()) for x in leaves if is_dataclass(x)
    )


current_call: ContextVar[Call] = ContextVar("current_call")
