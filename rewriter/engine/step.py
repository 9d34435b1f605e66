"""A step is one call of a model. Within it, blocks share what they work out from the same, unchanged, inputs.

A tensor's own count of writes cannot show that it is unchanged: under `inference_mode` it has none, and writes through
`.data` pass it by. So once something is shared, the step watches the operators that run between the regions.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewriter.torch_internals import (
    OpOverload,
    TorchDispatchMode,
    dispatch_modes,
    is_ordinary,
    pop_dispatch_mode,
    push_dispatch_mode,
    pytree,
    schema,
    storage_id,
    version,
)

Work = Callable[..., Sequence[Tensor]]


class _Shared(NamedTuple):
    inputs: Hashable
    memory: dict[int, torch.UntypedStorage]  # the inputs', kept alive so that their addresses stay theirs
    results: Sequence[Tensor]


class Step(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._shared: dict[Work, _Shared] = {}
        self._is_watching = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or else torch.compile would pass over whatever is called between the regions

    def once(self, work: Work, inputs: Sequence[Any]) -> Sequence[Tensor]:
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        if not all(map(is_ordinary, tensors)):
            return work(*inputs)
        identity, known = tuple(map(_identity, inputs)), self._shared.get(work)
        if known is None or known.inputs != identity:
            memory = {storage_id(x): x.untyped_storage() for x in tensors}
            known = self._shared[work] = _Shared(identity, memory, work(*inputs))
        return known.results

    def forget(self) -> None:
        self._shared.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, OpOverload):  # control flow, whose body is not seen
            self.forget()
        elif _may_write(func):
            self._forget_readers([x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)])
        return func(*args, **(kwargs or {}))

    def _forget_readers(self, tensors: Sequence[Tensor]) -> None:
        if not all(type(x) is torch.nn.Parameter or is_ordinary(x) for x in tensors):
            return self.forget()
        written = {storage_id(x) for x in tensors}
        self._shared = {work: known for work, known in self._shared.items() if written.isdisjoint(known.memory)}

    def _watch(self) -> None:
        self._is_watching = True
        push_dispatch_mode(self)

    def _stop_watching(self) -> None:
        self._is_watching = False
        pop_dispatch_mode()


_current: ContextVar[Step | None] = ContextVar("step", default=None)


@contextmanager
def in_a_step() -> Iterator[None]:
    if _current.get() is not None:
        yield
        return
    token = _current.set(step := Step())
    try:
        yield
    finally:
        _current.reset(token)
        if step in dispatch_modes():
            step._stop_watching()


@contextmanager
def unwatched() -> Iterator[Step | None]:
    """For a compiled region, which has to tell the step if it may have written to anything. None outside a step."""
    step = _current.get()
    if step is None or dispatch_modes() != [step] * step._is_watching:  # something else has taken it off the stack
        yield None
        if step:
            step.forget()
        return
    if step._is_watching:
        step._stop_watching()
    token = _current.set(None)
    try:
        yield step
    finally:
        _current.reset(token)
        if step._shared:
            step._watch()


def is_intercepted() -> bool:
    """Whether another tool, such as a FLOP counter or a tracer, wants to see every operator."""
    return not all(isinstance(mode, Step) for mode in dispatch_modes())


def _may_write(op: OpOverload) -> bool:
    """The schemas of collectives and of batch norms hide their writes."""
    return op.namespace != "aten" or schema(op).is_mutable or "_norm" in op.name()


def _identity(x: Any) -> Hashable:
    if not isinstance(x, Tensor):
        return x
    writes = None if x.is_inference() else version(x)  # these include other threads' and compiled code's
    return x.data_ptr(), x.shape, x.stride(), x.dtype, writes
