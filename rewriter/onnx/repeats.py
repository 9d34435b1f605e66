"""Like blocks are traced and translated once. Each later one is a single node until then, and then gets a copy.

Blocks are alike if, in a real call, they had the same settings and ran the same operators on their own arguments and
weights, and nothing else came of them but their results.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.utils.weak import WeakIdKeyDictionary

from rewriter._torch import TorchDispatchMode, pytree
from rewriter._torch.operators import schema
from rewriter._torch.tensors import formula, is_ordinary, storage_id
from rewriter.frontend.split import BLOCK, split
from rewriter.options import AUTO
from rewriter.runtime.signature import signature
from rewriter.runtime.stand_in import StandIn

DOMAIN, MARK, REPEAT = "rewriter.repeats", "Mark", "Repeat"
Around = Callable[[nn.Module, Callable[..., Any], Any, Any], Any]


class _Around(StandIn):
    around: Around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.module, self.original, args, kwargs)


@contextmanager
def standing_in(modules: Sequence[nn.Module], around: Around) -> Iterator[None]:
    stand_ins = list(map(_Around, modules))
    try:
        for stand_in in stand_ins:
            stand_in.around = around
            stand_in.install()
        yield
    finally:
        for stand_in in stand_ins:
            stand_in.uninstall()


@dataclass(eq=False)
class BlockCall:
    module: nn.Module
    arguments: list[Hashable]  # for each tensor among them, what tells its value from others
    steps: list[Hashable] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)  # in the order of their first use
    is_pure: bool = True
    template: "BlockCall | None" = None  # the earlier call that it repeats
    repeats: list["BlockCall"] = field(default_factory=list)


class Recorder(TorchDispatchMode):
    """Watches a real call. It knows a value by its memory, which it keeps only as long as the model does."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.blocks = [part.module for part in split(model, [AUTO]) if part.role == BLOCK and part.path]
        self.calls: list[BlockCall] = []
        self._current: BlockCall | None = None
        self._local: dict[int, Hashable] = {}  # what the current call knows each tensor as, by id
        self._alive: list[Tensor] = []
        self._private = WeakIdKeyDictionary()  # the call that has made or read a tensor for itself
        self._serials, self._writes = WeakIdKeyDictionary(), Counter[int]()
        self._count, self._used = 0, set[int]()

    def around(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        leaves, spec = pytree.tree_flatten((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        if self._current or not all(map(is_ordinary, tensors)):
            return forward(*args, **kwargs)
        self.note_use(tensors)
        self.calls.append(call := BlockCall(module, list(map(self._identity, tensors))))
        self._current, settings = call, _settings(module, forward)
        self._local = {id(x): ("argument", position) for position, x in reversed(list(enumerate(tensors)))}
        call.steps += settings, spec, tuple(map(self._described, leaves))
        try:
            result = forward(*args, **kwargs)
            results, spec = pytree.tree_flatten(result)
            call.steps += spec, tuple(map(self._described, results))
        finally:
            self._current, self._alive = None, []
        made = [x for x in results if isinstance(x, Tensor) and self._private.pop(x, None) is call]
        is_fresh = len(made) == sum(x is not None for x in results) and all(map(_is_real, made))
        is_fresh = is_fresh and len({storage_id(x) for x in made} - set(map(storage_id, tensors))) == len(made)
        is_plain = all(isinstance(x, Tensor | int | float | str | None) for x in leaves)
        call.is_pure &= is_fresh and is_plain and settings == _settings(module, forward)
        return result

    def _identity(self, x: Tensor) -> Hashable:
        self._count += 1
        return self._serials.setdefault(x, self._count), self._writes[storage_id(x)], _is_real(x)

    def note_use(self, tensors: Sequence[Any]) -> None:
        for x in filter(torch.is_tensor, tensors):
            if (owner := self._private.get(x)) and owner is not self._current:
                owner.is_pure = False
            elif isinstance(x, nn.Parameter) and not self._current:
                self._used.add(id(x))

    def _described(self, x: Any) -> Hashable:
        if not isinstance(x, Tensor):
            return repr(x)
        assert self._current
        if id(x) not in self._local:
            self._alive.append(x)
            is_own = type(x) is nn.Parameter and id(x) not in self._used and not self._private.get(x)
            self._local[id(x)] = ("weight", len(self._current.weights)) if is_own else self._identity(x)
            if is_own:
                self._current.weights.append(x)
                self._private[x] = self._current
        return self._local[id(x)], x.shape, is_ordinary(x) and x.is_contiguous(), x.dtype, x.device

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = pytree.tree_leaves((args, kwargs))
        self.note_use(given)
        result, call = op(*args, **(kwargs or {})), self._current
        if not hasattr(op, "tags") or schema(op).is_mutable:
            targets = [x for x in pytree.tree_leaves((args[:1], kwargs)) if isinstance(x, Tensor) and is_ordinary(x)]
            self._writes.update(map(storage_id, targets))
            if call and any(self._private.get(x) is not call or not self._is_made_here(x) for x in targets):
                call.is_pure = False
        if call:
            call.steps.append((op, *map(self._described, given)))
            for index, x in enumerate(pytree.tree_leaves(result)):
                if isinstance(x, Tensor) and id(x) not in self._local:
                    is_view = getattr(op, "is_view", False) and not self._is_made_here(args[0])
                    self._local[id(x)], self._private[x] = ("view" if is_view else "made", len(call.steps), index), call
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
            if first is not call and all(ours == theirs or (ours[2] and theirs[2]) for ours, theirs in pairs):  # type: ignore[index]
                call.template = first
                first.repeats.append(call)


def _is_real(x: Tensor) -> bool:
    """Whether the result of an ONNX node can stand for it."""
    return is_ordinary(x) and not x.is_complex() and x.is_contiguous()


def _settings(module: nn.Module, forward: Any) -> Hashable:
    """A function that holds values of its own is only like itself."""

    def holds_values(x: Any) -> bool:
        return isinstance(x, partial) or (isinstance(x, FunctionType) and bool(x.__closure__ or x.__defaults__))

    attributes = (x for part in module.modules() for x in vars(part).values())
    return signature(module, forward, (), {}), tuple(map(id, filter(holds_values, attributes)))


class _Traced(NamedTuple):
    arguments: list[Any]
    own: list[int]  # the places of those that differ from block to block
    results: list[Any]
    spec: pytree.TreeSpec


class Tracing:
    """Stands around the blocks while the model is traced, and follows the calls that were recorded."""

    def __init__(self, calls: Sequence[BlockCall]) -> None:
        self._calls, self._pending = calls, iter(calls)
        self._traced: dict[BlockCall, _Traced] = {}
        self._is_inside = False

    def around(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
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
            self._traced[call] = _Traced(leaves, own, [x if x is None else _mark(x, number) for x in results], spec)
        return result

    def _repeat(self, call: BlockCall, template: _Traced, own: Sequence[Tensor]) -> Any:
        """Its node takes the template's arguments, the template's results, and then its own arguments."""
        theirs, made = (
            [template.arguments[place] for place in template.own],
            [x for x in template.results if x is not None],
        )
        outputs = iter(_node(REPEAT, [*theirs, *made, *own], made, self._calls.index(call)))
        return pytree.tree_unflatten([x if x is None else next(outputs) for x in template.results], template.spec)


def _sizes(leaves: Sequence[Any]) -> list[Any]:
    return [list(map(formula, x.shape)) if isinstance(x, Tensor) else formula(x) for x in leaves]


def marked_call(node: Node) -> int | None:
    """The position of the call at whose edge this node stands, if it does."""
    is_a_mark = "onnx_symbolic" in str(node.target) and node.args[1] == MARK
    return node.kwargs["attr_ints"][0] if is_a_mark else None  # type: ignore[index, return-value]


def _mark(x: Tensor, call: int) -> Tensor:
    return _node(MARK, [x], [x], call)[0]


def _node(kind: str, inputs: Sequence[Tensor], like: Sequence[Tensor], call: int) -> list[Tensor]:
    dtypes, shapes = [x.dtype for x in like], [x.shape for x in like]
    outputs = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{kind}", inputs, {"call": call}, dtypes=dtypes, shapes=shapes, version=1
    )
    return [out.to(x.device) for out, x in zip(outputs, like, strict=True)]
