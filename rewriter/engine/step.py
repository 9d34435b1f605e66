"""A step is one call of a model. Within it, blocks share what they work out from the same, unchanged, inputs.

A tensor's own count of writes cannot show that it is unchanged: under `inference_mode` it has none, and writes through
`.data` pass it by. So once something is shared, the step watches the operators that run between the regions.

Under a `device_map`, each block gets fresh copies of its arguments. A copy that the step has seen being made stands for
its source, until either is written to.
"""

import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from rewriter.torch_internals import OpOverload, TorchDispatchMode, pytree
from rewriter.torch_internals.compiled_code import count_compiled, has_compiled_other_code
from rewriter.torch_internals.dispatch import dispatch_modes, pop_dispatch_mode, push_dispatch_mode
from rewriter.torch_internals.operators import schema
from rewriter.torch_internals.tensors import is_ordinary, version

Work = Callable[..., Sequence[Tensor]]
_COPIES = ("aten::_to_copy", "aten::to.device", "aten::to.dtype_layout", "aten::to.other")


class _Source(NamedTuple):
    identity: Hashable
    memory: Sequence[torch.UntypedStorage]


class _Shared(NamedTuple):
    inputs: Hashable
    memory: Sequence[torch.UntypedStorage]  # the inputs', kept alive so that their addresses stay theirs
    results: Sequence[Tensor]


class Step(TorchDispatchMode):
    supports_higher_order_operators = True
    has_met_compiled_code = False  # in this process. Its writes pass by the dispatcher.

    def __init__(self, frame: FrameType, recording: Any = None) -> None:
        super().__init__()
        self.recording = recording  # gets the operators that run between the regions
        self.frame = frame  # that of the model's call
        self.thread = threading.get_ident()
        self._shared: dict[Work, _Shared] = {}
        self._sources: WeakKeyDictionary[torch.UntypedStorage, _Source] = WeakKeyDictionary()  # of copies
        self._is_watching = False
        self._compiled_before = 0  # the watch began

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Dynamo asks before it compiles something under this mode. If not, it would pass over the user's function."""
        cls.has_met_compiled_code = True
        return True

    def once(self, work: Work, inputs: Sequence[Any]) -> Sequence[Tensor]:
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        if not all(map(is_ordinary, tensors)) or (
            self.has_met_compiled_code and any(map(Tensor.is_inference, tensors))
        ):
            return work(*inputs)
        identity, known = tuple(map(self._identity, inputs)), self._shared.get(work)
        if known is None or known.inputs != identity:
            memory = [storage for x in tensors for storage in self._memory(x)]
            known = self._shared[work] = _Shared(identity, memory, work(*inputs))
        return known.results

    def _identity(self, x: Any) -> Hashable:
        if not isinstance(x, Tensor):
            return x
        writes = None if x.is_inference() else version(x)  # these include other threads' and compiled code's
        source = None if writes else self._sources.get(x.untyped_storage())
        place = (source.identity, x.device, x.storage_offset()) if source else x.data_ptr()
        return place, x.shape, x.stride(), x.dtype, writes

    def _memory(self, x: Tensor) -> list[torch.UntypedStorage]:
        source = self._sources.get(storage := x.untyped_storage())
        return [storage, *(source.memory if source else ())]

    def _note_copy(self, source: Tensor, copy: Tensor) -> None:
        is_plain = is_ordinary(source) and is_ordinary(copy) and not (source.is_conj() or source.is_neg())
        is_fresh = is_plain and copy.untyped_storage() is not source.untyped_storage()
        if is_fresh and copy.is_inference() >= source.is_inference():
            made = self._identity(source), copy.dtype, copy.stride()
            self._sources[copy.untyped_storage()] = _Source(made, self._memory(source))

    def forget(self) -> None:
        self._shared.clear()
        self._sources.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, OpOverload):  # control flow, whose body is not seen
            self.forget()
        elif (self._shared or self._sources) and _may_write(func):
            self._forget_readers([x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)])
        result = func(*args, **(kwargs or {}))
        if self._shared and isinstance(func, OpOverload) and func.name() in _COPIES:
            self._note_copy(args[0], result)
        if self.recording and self.is_under_way():
            self.recording.note_operator(func, args, kwargs, result)
        return result

    def _forget_readers(self, tensors: Sequence[Tensor]) -> None:
        if not all(type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided for x in tensors):
            return self.forget()
        written = [x.untyped_storage() for x in tensors]
        for work, known in list(self._shared.items()):
            if any(_overlap(a, b) for a in written for b in known.memory):
                del self._shared[work]
        for copy, source in list(self._sources.items()):
            if any(_overlap(a, b) for a in written for b in (copy, *source.memory)):
                del self._sources[copy]

    def is_under_way(self) -> bool:
        """An interrupt ends the model's call, and no hook hears of it."""
        return any(caller is self.frame for caller, _ in traceback.walk_stack(sys._getframe()))

    @contextmanager
    def recorded(self) -> Iterator[None]:
        """For a region with no match, such as a bare norm, which may be a part of a site in the code around it."""
        self.watch()
        try:
            yield
        finally:
            self.stop_watching()

    def watch(self) -> None:
        self._is_watching, self._compiled_before = True, count_compiled()
        push_dispatch_mode(self)

    def stop_watching(self) -> None:
        """A mode that the model has entered meanwhile stays where it is."""
        if self._is_watching and has_compiled_other_code(self._compiled_before):  # torch 2.10 does not ask
            Step.has_met_compiled_code = True
        self._is_watching = False
        if self in (modes := dispatch_modes()):
            above = [pop_dispatch_mode() for _ in modes[modes.index(self) :]][:-1]
            for mode in reversed(above):
                push_dispatch_mode(mode)


_current: ContextVar[Step | None] = ContextVar("step", default=None)


def _this_threads() -> Step | None:
    step = _current.get()
    return step if step and step.thread == threading.get_ident() else None


def begin_step(frame: FrameType, recording: Any) -> None:
    """Does nothing inside a step."""
    end_interrupted_step()
    if _this_threads():
        return
    is_recorded = recording is not None and not recording.has_begun and not is_intercepted()
    _current.set(step := Step(frame, recording if is_recorded else None))
    if is_recorded:
        recording.has_begun = True
        step.watch()


def end_step(frame: FrameType, has_failed: bool) -> None:
    if (step := _this_threads()) and step.frame is frame:
        _current.set(None)
        step.stop_watching()
        if has_failed and step.recording:
            step.recording.start_afresh()


def end_interrupted_step() -> None:
    if (step := _this_threads()) and not step.is_under_way():
        end_step(step.frame, has_failed=True)


@contextmanager
def unwatched() -> Iterator[Step | None]:
    """For a compiled region, which has to tell the step if it may have written to anything. None outside a step."""
    step = _this_threads()
    if step is None or dispatch_modes() != [step] * step._is_watching:  # something else has taken it off the stack
        if step:
            step.forget()
        yield None
        return
    step.stop_watching()
    _current.set(None)
    try:
        yield step
    except Exception:
        step.forget()
        _current.set(step)
        raise
    # After an interrupt, which no hook hears of, this is not reached, and so the step has ended.
    _current.set(step)
    if step._shared or step._sources or step.recording:
        step.watch()


def is_intercepted() -> bool:
    """Whether another tool, such as a FLOP counter or a tracer, wants to see every operator."""
    return not all(isinstance(mode, Step) for mode in dispatch_modes())


def _may_write(op: OpOverload) -> bool:
    """The schemas of collectives and of batch norms hide their writes. Writes to `.data`, a detach, may go unseen."""
    return op.namespace != "aten" or schema(op).is_mutable or "_norm" in op.name() or op.name() == "aten::detach"


def _overlap(a: torch.UntypedStorage, b: torch.UntypedStorage) -> bool:
    """By address, since two storages may lie over the same memory, as DLPack's do."""
    return a.data_ptr() < b.data_ptr() + b.nbytes() and b.data_ptr() < a.data_ptr() + a.nbytes()
