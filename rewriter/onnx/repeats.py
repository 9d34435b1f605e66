"""Like blocks are traced and translated once. Each later one is a single node until then, and then gets a copy.

Blocks are alike if, in a real call, they had the same settings and ran the same operators on their own arguments and
weights, and nothing else came of them but their results.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph
from torch.utils.weak import WeakIdKeyDictionary

from rewriter._torch import TorchDispatchMode, pytree
from rewriter._torch.operators import schema
from rewriter._torch.tensors import formula, is_ordinary, storage_id
from rewriter.frontend.split import BLOCK, split
from rewriter.options import AUTO
from rewriter.runtime.signature import signature
from rewriter.runtime.stand_in import StandIn

DOMAIN, MARK, REPEAT = "rewriter.repeats", "Mark", "Repeat"
Interceptor = Callable[[nn.Module, Callable[..., Any], Any, Any], Any]  # gets a module, its `forward`, args and kwargs


class _Intercepted(StandIn):
    interceptor: Interceptor

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.interceptor(self.module, self.original, args, kwargs)


@contextmanager
def intercepting(modules: Sequence[nn.Module], interceptor: Interceptor) -> Iterator[None]:
    with ExitStack() as stack:
        for stand_in in map(_Intercepted, modules):
            stand_in.interceptor = interceptor
            stand_in.install()
            stack.callback(stand_in.uninstall)
        yield


class _Value(NamedTuple):
    """Tells a tensor's value from all others in the model's call."""

    serial: int
    version: int  # the count of writes to its memory
    fits_onnx: bool


@dataclass(eq=False)
class BlockCall:
    module: nn.Module
    arguments: list[_Value]  # the tensors among them
    steps: list[Hashable] = field(default_factory=list)  # its settings, arguments, operators and results
    weights: list[Tensor] = field(default_factory=list)  # in the order of their first use
    is_pure: bool = True
    template: "BlockCall | None" = None  # the earlier call that it repeats
    repeats: list["BlockCall"] = field(default_factory=list)


class BlockRecorder(TorchDispatchMode):
    """Watches a real call. It knows a value by its memory, which it keeps only as long as the model does."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.blocks = [part.module for part in split(model, [AUTO]) if part.role == BLOCK and part.path]
        self.calls: list[BlockCall] = []
        self._current: BlockCall | None = None
        self._local: dict[int, Hashable] = {}  # what the current call knows each tensor as, by id
        self._alive: list[Tensor] = []
        self._owners = WeakIdKeyDictionary()  # the call that has made or read a tensor for itself
        self._serials, self._writes = WeakIdKeyDictionary(), Counter[int]()
        self._counter = count()
        self._outer_weights: set[int] = set()  # the ids of those that are used outside the blocks

    def record(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        leaves, spec = pytree.tree_flatten((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        if self._current or not all(map(is_ordinary, tensors)):
            return forward(*args, **kwargs)
        self.note_use(tensors)
        self.calls.append(call := BlockCall(module, list(map(self._value_of, tensors))))
        self._current, settings = call, _settings(module, forward)
        self._local = {id(x): ("argument", position) for position, x in reversed(list(enumerate(tensors)))}
        call.steps += settings, spec, tuple(map(self._describe, leaves))
        try:
            result = forward(*args, **kwargs)
            results, spec = pytree.tree_flatten(result)
            call.steps += spec, tuple(map(self._describe, results))
        finally:
            self._current, self._alive = None, []
        made = [x for x in results if isinstance(x, Tensor) and self._owners.pop(x, None) is call]
        is_fresh = len(made) == sum(x is not None for x in results) and all(map(_fits_onnx, made))
        is_fresh = is_fresh and len({storage_id(x) for x in made} - set(map(storage_id, tensors))) == len(made)
        is_plain = all(isinstance(x, Tensor | int | float | str | None) for x in leaves)
        call.is_pure &= is_fresh and is_plain and settings == _settings(module, forward)
        return result

    def _value_of(self, x: Tensor) -> _Value:
        return _Value(self._serials.setdefault(x, next(self._counter)), self._writes[storage_id(x)], _fits_onnx(x))

    def note_use(self, tensors: Sequence[Any]) -> None:
        """A block is not pure if other code reads its weights, or a tensor that it has made and not returned."""
        for x in filter(torch.is_tensor, tensors):
            if (owner := self._owners.get(x)) and owner is not self._current:
                owner.is_pure = False
            elif isinstance(x, nn.Parameter) and not self._current:
                self._outer_weights.add(id(x))

    def _describe(self, x: Any) -> Hashable:
        if not isinstance(x, Tensor):
            return repr(x)
        assert self._current
        if id(x) not in self._local:
            self._alive.append(x)
            is_own = type(x) is nn.Parameter and id(x) not in self._outer_weights and not self._owners.get(x)
            self._local[id(x)] = ("weight", len(self._current.weights)) if is_own else self._value_of(x)
            if is_own:
                self._current.weights.append(x)
                self._owners[x] = self._current
        return self._local[id(x)], x.shape, is_ordinary(x) and x.is_contiguous(), x.dtype, x.device

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = pytree.tree_leaves((args, kwargs))
        self.note_use(given)
        result, call = op(*args, **(kwargs or {})), self._current
        if not hasattr(op, "tags") or schema(op).is_mutable:
            targets = [x for x in pytree.tree_leaves((args[:1], kwargs)) if isinstance(x, Tensor) and is_ordinary(x)]
            self._writes.update(map(storage_id, targets))
            if call and any(self._owners.get(x) is not call or not self._is_made_here(x) for x in targets):
                call.is_pure = False
        if call:
            call.steps.append((op, *map(self._describe, given)))
            for index, x in enumerate(pytree.tree_leaves(result)):
                if isinstance(x, Tensor) and id(x) not in self._local:
                    is_view = getattr(op, "is_view", False) and not self._is_made_here(args[0])
                    self._local[id(x)], self._owners[x] = ("view" if is_view else "made", len(call.steps), index), call
                    self._alive.append(x)
        return result

    def _is_made_here(self, x: Tensor) -> bool:
        name: Any = self._local.get(id(x), [""])
        return name[0] == "made"

    def find_repeats(self) -> None:
        templates: dict[Hashable, BlockCall] = {}
        for call in (call for call in self.calls if call.is_pure):
            first = templates.setdefault(tuple(call.steps), call)
            pairs = zip(first.arguments, call.arguments, strict=True)
            if first is not call and all(a == b or (a.fits_onnx and b.fits_onnx) for a, b in pairs):
                call.template = first
                first.repeats.append(call)


def _fits_onnx(x: Tensor) -> bool:
    """Whether the result of an ONNX node can stand for it."""
    return is_ordinary(x) and not x.is_complex() and x.is_contiguous()


def _settings(module: nn.Module, forward: Any) -> Hashable:
    """A block's structure and attributes. Among those, a function that holds values of its own equals only itself."""

    def holds_values(x: Any) -> bool:
        return isinstance(x, partial) or (isinstance(x, FunctionType) and bool(x.__closure__ or x.__defaults__))

    attributes = (x for part in module.modules() for x in vars(part).values())
    return signature(module, forward, (), {}), tuple(map(id, filter(holds_values, attributes)))


class _Template(NamedTuple):
    """The traced call of a block that others repeat."""

    arguments: list[Any]
    own: list[int]  # the places of those that differ from block to block
    results: list[Any]
    spec: pytree.TreeSpec


class BlockTracer:
    """While the model is traced, it puts Mark nodes at a template's edges, and a Repeat node for each later call."""

    def __init__(self, calls: Sequence[BlockCall]) -> None:
        self._calls, self._pending = calls, iter(calls)
        self._traced: dict[BlockCall, _Template] = {}
        self._is_inside = False

    def trace(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._is_inside:
            return forward(*args, **kwargs)
        call = next(self._pending, None)
        if call is None or call.module is not module:
            raise RuntimeError("the trace calls other blocks than the model's real call did")
        leaves, spec = pytree.tree_flatten((args, kwargs))
        if template := call.template:
            traced = self._traced[template]
            if _sizes(leaves) == _sizes(traced.arguments):
                return self._repeat(call, traced, [leaves[place] for place in traced.own])
            template.repeats.remove(call)  # they were alike only at the sizes of the example
        places, number = [place for place, x in enumerate(leaves) if isinstance(x, Tensor)], self._calls.index(call)
        own = [places[i] for i, x in enumerate(call.arguments) if any(r.arguments[i] != x for r in call.repeats)]
        marks = {id(leaves[place]): _mark(leaves[place], number) for place in own}
        leaves = [marks[id(x)] if place in own else x for place, x in enumerate(leaves)]
        args, kwargs = pytree.tree_unflatten(leaves, spec)
        self._is_inside = True
        try:
            result = forward(*args, **kwargs)
        finally:
            self._is_inside = False
        if call.repeats:
            results, spec = pytree.tree_flatten(result)
            self._traced[call] = _Template(leaves, own, [x if x is None else _mark(x, number) for x in results], spec)
        return result

    def _repeat(self, call: BlockCall, template: _Template, own: Sequence[Tensor]) -> Any:
        """Its node takes the template's arguments, the template's results, and then its own arguments."""
        theirs = [template.arguments[place] for place in template.own]
        made = [x for x in template.results if x is not None]
        outputs = iter(_node(REPEAT, [*theirs, *made, *own], made, self._calls.index(call)))
        return pytree.tree_unflatten([x if x is None else next(outputs) for x in template.results], template.spec)


def _sizes(leaves: Sequence[Any]) -> list[Any]:
    return [list(map(formula, x.shape)) if isinstance(x, Tensor) else formula(x) for x in leaves]


def run_counts(graph: Graph, calls: Sequence[BlockCall]) -> dict[str, int]:
    """How many calls each node of a template stands for, by the node's name."""
    nodes: list[Any] = list(graph.nodes)
    marks: dict[int, list[int]] = {}
    for position, node in enumerate(nodes):
        if "onnx_symbolic" in str(node.target) and node.args[1] == MARK:
            marks.setdefault(node.kwargs["attr_ints"][0], []).append(position)
    return {node.name: 1 + len(calls[call].repeats) for call, at in marks.items() for node in nodes[at[0] : at[-1]]}


def _mark(x: Tensor, call: int) -> Tensor:
    return _node(MARK, [x], [x], call)[0]


def _node(kind: str, inputs: Sequence[Tensor], like: Sequence[Tensor], call: int) -> list[Tensor]:
    dtypes, shapes = [x.dtype for x in like], [x.shape for x in like]
    outputs = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{kind}", inputs, {"call": call}, dtypes=dtypes, shapes=shapes, version=1
    )
    return [out.to(x.device) for out, x in zip(outputs, like, strict=True)]
