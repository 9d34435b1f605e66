"""Finds the sites in the code that calls the blocks. That code stays Python, so they are listed as near misses."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import traceback as fx_traceback
from torch.utils.weak import WeakIdKeyDictionary

from rewriter._torch import TorchDispatchMode, pytree
from rewriter._torch.dispatch import depends_on_values, dispatch_modes, push_dispatch_mode, remove_dispatch_mode
from rewriter._torch.tensors import new_fake_mode
from rewriter.compiler import pipeline
from rewriter.compiler.manager import PassManager
from rewriter.ir.edit import trace
from rewriter.ir.nodes import aten
from rewriter.ir.unit import NOT_THE_USERS, Unit
from rewriter.options import Options
from rewriter.plan.graph import NearMiss, Plan

_MOST_CALLS = 2000
_REASON = "it is in the code that calls the blocks, which stays Python"


class _Value:
    def __init__(self, x: Tensor) -> None:
        self.fake = partial(torch.empty_strided, x.shape, x.stride(), dtype=x.dtype, device=x.device)
        self.is_used = False


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Any
    results: list[Any]
    frame: str  # as a traceback has it


class Recording(TorchDispatchMode):
    """The calls of one step that are in no region with a match, without their tensors."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.start_afresh()

    def start_afresh(self) -> None:
        self.is_complete = False
        self.found: Plan | None = None
        self._calls: list[_Call] = []
        self._inputs: list[_Value] = []
        self._values = WeakIdKeyDictionary()

    def end(self) -> None:
        """Lets go of the tensors: `swap_tensors` refuses a weight that has even a weak reference."""
        self._values.clear()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """If not, Dynamo would pass over a function of the user's that is compiled between the blocks."""
        return True

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            try:
                push_dispatch_mode(self)
                return function(*args, **kwargs)
            finally:
                remove_dispatch_mode(self)
        finally:
            remove_dispatch_mode(self)  # an interrupt may have cut the first one short

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        is_aten = getattr(operator, "namespace", "") == "aten"
        if is_aten and not depends_on_values(operator) and torch.Tag.inplace_view not in operator.tags:
            self._note(_layer_norm if operator is aten.native_layer_norm.default else operator, args, kwargs, result)
        return result

    def _note(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        given, made = pytree.tree_leaves((args, kwargs)), pytree.tree_leaves(result)
        tensors = [x for x in (*given, *made) if isinstance(x, Tensor)]
        if len(self._calls) >= _MOST_CALLS or not all(map(_is_plain, tensors)):
            return
        arguments = pytree.tree_map_only(Tensor, self._known, (args, kwargs or {}))
        results = [_Value(x) if isinstance(x, Tensor) else None for x in made]
        for x, value in zip(made, results, strict=True):
            if value:
                self._values[x] = value
        frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
        file, line = next((x for x in frames if not x[0].startswith((*NOT_THE_USERS, "<eval_with_key>"))), ("", 0))
        self._calls.append(_Call(function, arguments, results, f'  File "{file}", line {line}'))

    def _known(self, x: Tensor) -> _Value:
        if x not in self._values:
            self._values[x] = _Value(x)
            self._inputs.append(self._values[x])
        self._values[x].is_used = True
        return self._values[x]

    def search(self, options: Options) -> Plan:
        """Done only when a report asks for it, so that no start waits for it."""
        if self.found is None and self._calls and self.is_complete:
            with torch.inference_mode(False), torch.no_grad(), new_fake_mode(), fx_traceback.preserve_node_meta():
                unit = Unit(trace(self._replay, [value.fake() for value in self._inputs]), Plan(), {}, "")
            with torch.inference_mode(False), torch.no_grad():
                pipeline.count_matches(unit, PassManager(options, options.platform_for([])))
            self.found = Plan(near_misses=[NearMiss(x.op, x.place, _REASON, []) for x in unit.plan.matches])
        return self.found or Plan()

    def _replay(self, *inputs: Tensor) -> list[Tensor]:
        known = dict(zip(self._inputs, inputs, strict=True))
        for function, arguments, results, frame in list(self._calls):
            args, kwargs = pytree.tree_map_only(_Value, known.__getitem__, arguments)
            fx_traceback.set_stack_trace([frame])
            try:
                made = pytree.tree_leaves(function(*args, **kwargs))
            except Exception:  # it needs real values
                made = []
            for index, value in enumerate(results):
                if value:
                    known[value] = made[index] if index < len(made) else value.fake()
        return [x for value, x in known.items() if not value.is_used]


def is_intercepted() -> bool:
    """Whether another tool, such as a FLOP counter or a tracer, wants to see every operator."""
    return not all(isinstance(mode, Recording) for mode in dispatch_modes())


@contextmanager
def unrecorded() -> Iterator[Recording | None]:
    """Gives the recording that it has paused, if there was one. An interrupt ends the call, and so leaves it off."""
    recording = next((mode for mode in dispatch_modes() if isinstance(mode, Recording)), None)
    if recording is None:
        yield None
        return
    remove_dispatch_mode(recording)
    try:
        yield recording
    except Exception:
        push_dispatch_mode(recording)
        raise
    push_dispatch_mode(recording)


def _is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not (x.is_nested or x.is_quantized)


def _layer_norm(*args: Any) -> Tensor:
    """As it was before the dispatcher took it apart."""
    return aten.layer_norm.default(*args)
