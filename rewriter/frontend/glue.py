"""Finds the sites that no one graph holds: in the code that calls the blocks, and across graph breaks.

One call is recorded: each operator that Python calls, and each graph that runs meanwhile. Replayed on fake tensors, it
is one graph that the rules can search. What they find beyond the graphs' own sites is a near miss.
"""

import sys
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.traceback import preserve_node_meta
from torch.multiprocessing.reductions import StorageWeakRef

from rewriter._torch import TorchDispatchMode, pytree
from rewriter._torch.dispatch import (
    depends_on_values,
    dispatch_modes,
    has_storage,
    push_dispatch_mode,
    remove_dispatch_mode,
)
from rewriter._torch.frames import compile_lock
from rewriter._torch.tensors import new_fake_mode
from rewriter.compiler.manager import PassManager
from rewriter.errors import summary
from rewriter.frontend.autocast import ambient_blocks
from rewriter.frontend.recompose import join_matmuls, whole
from rewriter.frontend.to_aten import rerunning
from rewriter.ir.edit import RECORDED, trace
from rewriter.ir.passes import Stage, run_passes
from rewriter.ir.unit import NOT_THE_USERS, Unit
from rewriter.options import Options
from rewriter.plan.fallback import Fallback, Kind
from rewriter.plan.graph import NearMiss, Plan, Site

_MOST_CALLS = 2000  # of operators


class Why(NamedTuple):
    reason: str
    advice: str = ""  # the other two come with a fallback, which has it


BETWEEN_BLOCKS = Why(
    "it is in the code that calls the blocks, which stays Python",
    "To have a site between the blocks rewritten, give it a submodule of its own.",
)
AT_A_BREAK = Why("a graph break cuts it, or leaves it in code that runs as Python")
NOT_CAPTURED = Why("its region cannot be captured, and runs as written")


class Piece:
    """A graph that Dynamo has just captured, as a recording replays it."""

    def __init__(self, captured: GraphModule, plan: Plan) -> None:
        self.run, self.plan = rerunning(captured), plan
        self.size = sum(node.op.startswith("call_") for node in captured.graph.nodes)


class _Value:
    def __init__(self, x: Tensor) -> None:
        self.kind = tuple(x.shape), x.dtype
        self.fake = partial(torch.empty_strided, x.shape, x.stride(), dtype=x.dtype, device=x.device)
        self.is_used = False


@dataclass
class _Call:
    function: Callable[..., Any]
    arguments: Any
    results: list[_Value | None]
    frame: str  # as a traceback has it
    plan: Plan | None  # of a graph


class Recording(TorchDispatchMode):
    """It holds none of the tensors, not even weakly, since `swap_tensors` would refuse them."""

    supports_higher_order_operators = True

    def __init__(self, why: Why = BETWEEN_BLOCKS, searched: MutableMapping[Hashable, Plan] | None = None) -> None:
        """The recordings of like blocks share `searched`, and so one search."""
        super().__init__()
        self._why, self._searched = why, {} if searched is None else searched
        self.start_afresh()

    def start_afresh(self) -> None:
        self.is_complete = False
        self.found: Plan | None = None
        self.regions: Counter[str] = Counter()  # how often each was called
        self._calls: list[_Call] = []
        self._size = 0
        self._inputs: list[_Value] = []
        self._values: dict[Hashable, _Value] = {}

    def end(self) -> None:
        self._values.clear()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """If not, Dynamo would pass over the pieces, and over a function of the user's that is compiled."""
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
            self.end()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        is_aten = getattr(operator, "namespace", "") == "aten"
        if is_aten and not depends_on_values(operator) and torch.Tag.inplace_view not in operator.tags:
            self._note(whole(operator), args, kwargs or {}, result)
        return result

    def note_piece(self, piece: Piece, inputs: Any, result: Any) -> None:
        self._note(piece.run, inputs, {"autocasts": ambient_blocks(inputs)}, result, piece)

    def _note(self, function: Any, args: Any, kwargs: Any, result: Any, piece: Piece | None = None) -> None:
        self._size += piece.size if piece else 1
        given, made = pytree.tree_leaves((args, kwargs)), pytree.tree_leaves(result)
        if self._size > _MOST_CALLS or not all(_is_plain(x) for x in (*given, *made) if isinstance(x, Tensor)):
            return
        arguments = pytree.tree_map_only(Tensor, self._known, (args, kwargs))
        results = [_Value(x) if isinstance(x, Tensor) else None for x in made]
        self._values.update((_identity(x), value) for x, value in zip(made, results, strict=True) if value)
        frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
        file, line = next((x for x in frames if not x[0].startswith((*NOT_THE_USERS, "<eval_with_key>"))), ("", 0))
        frame = f'  File "{file}", line {line}'
        self._calls.append(_Call(function, arguments, results, frame, piece.plan if piece else None))

    def _known(self, x: Tensor) -> _Value:
        if (key := _identity(x)) not in self._values:
            self._values[key] = _Value(x)
            self._inputs.append(self._values[key])
        self._values[key].is_used = True
        return self._values[key]

    def search(self, options: Options) -> Plan:
        """Done only when a report asks for it, so that no start waits for it."""
        if self.found is None and self.is_complete:
            key = self._why, *((x.function, x.frame, *(y and y.kind for y in x.results)) for x in self._calls)
            with compile_lock:  # it traces, perhaps in a thread that polls, and two traces would corrupt each other
                self.found = self._searched[key] = self._searched.get(key) or self._search(options)
        return self.found or Plan()

    def _search(self, options: Options) -> Plan:
        found = Plan()
        if self._size > _MOST_CALLS:
            found.fallbacks.append(Fallback(Kind.GLUE, f"only its first {_MOST_CALLS} calls were searched for sites"))
        try:
            with torch.inference_mode(False), torch.no_grad():
                found.near_misses += (
                    sorted(self._missed(options), key=attrgetter("op", "source")) if self._calls else ()
                )
        except Exception as error:
            found.fallbacks.append(Fallback(Kind.GLUE, f"it could not be searched for sites: {summary(error)}"))
        return found

    def _missed(self, options: Options) -> Iterator[NearMiss]:
        with new_fake_mode(), preserve_node_meta():
            unit = Unit(trace(self._replay, [value.fake() for value in self._inputs]), Plan(), {}, "")
        join_matmuls(unit.graph)
        passes = PassManager(options, options.platform_for([])).passes()
        run_passes(unit, passes, until=Stage.NORMALIZE)
        position = {node.name: node.meta[RECORDED] for node in unit.graph.nodes if RECORDED in node.meta}
        run_passes(unit, passes, since=Stage.RECOGNIZE, until=Stage.RECOGNIZE)

        sites: list[Site | NearMiss] = [*unit.plan.matches, *unit.plan.near_misses]
        spans = [(site, sorted({position[name] for name in site.nodes if name in position})) for site in sites]
        told = [_told(call.plan) for call in self._calls]
        # A graph may have told of a part of a site, such as a norm without its weight. Its whole sites come first.
        for site, calls in sorted(spans, key=lambda span: len(span[1])):
            if teller := next((told[index] for index in calls if told[index][site.op]), None):
                teller[site.op] -= 1
            elif isinstance(site, Site) and not (len(calls) == 1 and self._calls[calls[0]].plan):
                yield NearMiss(site.op, site.place, self._why.reason, [], advice=self._why.advice)

    def _replay(self, *inputs: Tensor) -> list[Tensor]:
        known, mode = dict(zip(self._inputs, inputs, strict=True)), get_proxy_mode()
        assert mode
        for position, call in enumerate(self._calls):
            args, kwargs = pytree.tree_map_only(_Value, known.__getitem__, call.arguments)
            try:
                made = pytree.tree_leaves(call.function(*args, **kwargs))
            except Exception:  # it needs real values
                made = []
            for index, value in enumerate(call.results):
                if value:
                    known[value] = made[index] if index < len(made) and _fits(made[index], value) else value.fake()
            for node in takewhile(lambda node: RECORDED not in node.meta, reversed(mode.tracer.graph.nodes)):
                own = node.meta.get("stack_trace") if call.plan else ""
                node.meta.update({RECORDED: position, "stack_trace": f"{call.frame}\n{own or ''}"})
        return [x for value, x in known.items() if not value.is_used]


def _told(plan: Plan | None) -> Counter[str]:
    """The sites that the report has from a graph itself, without the ops that the model calls."""
    return Counter([*(x.op for x in plan.matches if x.rule), *(x.op for x in plan.near_misses)] if plan else [])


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
    is_dense = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and has_storage(x)
    return is_dense and not (x.is_nested or x.is_quantized)


def _identity(x: Tensor) -> Hashable:
    """A later tensor may get the same `id`, but then not the same memory too, unless it is the same value."""
    return id(x), StorageWeakRef(x.untyped_storage()), x.storage_offset(), x.shape, x.stride()


def _fits(made: Any, value: _Value) -> bool:
    """A size that comes from the data is a symbol in the replay."""
    is_fixed = isinstance(made, Tensor) and all(isinstance(size, int) for size in made.shape)
    return is_fixed and (tuple(made.shape), made.dtype) == value.kind
