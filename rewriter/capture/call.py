"""One call of a region, as Dynamo's backend and the compiled graphs get to know it."""

import inspect
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field, is_dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from rewriter.eight_bit.switchboard import Switchboard
from rewriter.engine.step import Step
from rewriter.measure.check import Compiled
from rewriter.plan.graph import Compile, Fallback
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
    traces: int  # how often its region has been traced before
    size: int  # the activations among its arguments
    trace: str  # the name of the trace that its region ran last, and then of its own
    is_block: bool = False
    switchboard: Switchboard | None = None
    workshop: Any = None  # see backend.py
    step: Step | None = None
    in_pieces: bool = False
    may_grow: bool = True  # it may ask for a graph that suits its size
    # What has come of it:
    graphs: list[Compiled] = field(default_factory=list)  # those that ran, in order
    made: Compiled | None = None  # by the backend
    cause: str = ""  # of the trace of one of its pieces
    not_stored: str = ""  # why its trace is not in the cache
    cache_key: str | None = None
    was_traced: bool = False
    was_built: bool = False  # a graph was compiled, and not just found to be like an earlier one
    has_grown: bool = False  # a graph is now known to suit a larger size
    is_outdated: bool = False  # one of its pieces has to be compiled again
    compiles: list[Compile] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)

    @property
    def title(self) -> str:
        return self.path or type(self.module).__name__

    @cached_property
    def weights(self) -> Hashable:
        """Blocks of one class are alike if these are."""
        return tuple((name, tuple(x.shape), x.dtype) for name, x in self.module.named_parameters())

    @cached_property
    def trainable(self) -> Hashable:
        """Guards tell this too, although under `no_grad` it seldom matters."""
        return tuple(x.requires_grad for x in self.module.parameters())

    def tensors(self) -> list[Tensor]:
        leaves = pytree.tree_leaves((self.args, self.kwargs))
        return [*(x for x in leaves if isinstance(x, Tensor)), *self.module.parameters()]

    def parameters(self) -> tuple[str, ...]:
        code = getattr(self.forward, "__code__", None)
        return code.co_varnames[: code.co_argcount] if code else ()

    def names(self) -> dict[int, str]:
        """What the model's author calls each submodule, weight and argument, by `id`."""
        module = self.module
        named = [*module.named_modules(), *module.named_parameters(), *module.named_buffers()]
        for name, argument in (*zip(self.parameters()[1:], self.args, strict=False), *self.kwargs.items()):
            items = enumerate(argument) if isinstance(argument, tuple | list) else ()
            named += [(name, argument), *((f"{name}.{index}", item) for index, item in items)]
        return {id(thing): name for name, thing in reversed(named)}

    def source(self) -> str:
        code = getattr(inspect.unwrap(type(self.module).forward), "__code__", Call.source.__code__)
        return f"{code.co_filename}:{code.co_firstlineno}"


def size_of(values: Iterable[Any], depth: int = 4) -> int:
    """This is on every call's way, where a pytree would take too long. Some models pass tensors in a dataclass."""
    size = 0
    for x in values:
        if type(x) is Tensor or (isinstance(x, Tensor) and not isinstance(x, nn.Parameter)):
            size += x.numel()
        elif x is None or not depth:
            continue
        elif isinstance(x, (tuple, list, dict)):
            size += size_of(x.values() if isinstance(x, dict) else x, depth - 1)
        elif is_dataclass(x):
            size += size_of(getattr(x, "__dict__", {}).values(), depth - 1)
    return size


current_call: ContextVar[Call] = ContextVar("current_call")
