"""Copies of weights that are never stale, and a watch on the weights themselves.

A write through `.data`, as in a LoRA merge, moves no counter. So some numbers of each weight are compared on each step:
at least one from every row and every column.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from rewriter._torch.tensors import version
from rewriter.plan.graph import dotted

# A weight that has other memory and other values on this many calls in a row is a placeholder between the calls.
_OFFLOADED = 2


class Slot(NamedTuple):
    """Where a model holds a weight."""

    name: str  # the whole path
    owner: "ref[nn.Module]"  # a block leads to its traces, which must not keep it alive
    attribute: str

    @property
    def weight(self) -> Tensor | None:
        """None while it has no values, as between the calls of an offloaded layer."""
        weight = getattr(self.owner(), self.attribute, None)
        is_there = type(weight) is nn.Parameter and not weight.is_meta and weight.untyped_storage().nbytes() > 0
        return weight if is_there else None


class Slots:
    """Finds a region's weights by their memory, since the pieces of a broken graph serve several linears."""

    def __init__(self, path: str, module: nn.Module, on_gone: Callable[[set[str]], None]) -> None:
        self._path, self._module, self._on_gone = path, ref(module), on_gone
        self._by_address: dict[int, Slot] = {}
        self._names: set[str] = set()
        self._graph: object = None

    def follow(self, graph: object) -> None:
        """With another graph, an adapter may have come or gone."""
        if graph is not self._graph:
            self._graph = graph
            self._search()

    def of(self, weight: Tensor) -> Slot | None:
        slot = self._by_address.get(address := weight.data_ptr())
        if slot is None or (now := slot.weight) is None or now.data_ptr() != address:
            self._search()
        return self._by_address.get(address)

    def _search(self) -> None:
        module = self._module()
        assert module is not None
        slots = [
            Slot(dotted(inner, name), ref(owner), name)
            for inner, owner in module.named_modules(prefix=self._path)
            for name, x in owner.named_parameters(recurse=False)
            if x.dim() == 2
        ]
        self._by_address = {x.data_ptr(): slot for slot in slots if (x := slot.weight) is not None}
        earlier, self._names = self._names, {slot.name for slot in slots}
        self._on_gone(earlier - self._names)


class _Copy(NamedTuple):
    of: Hashable
    tensors: Sequence[Tensor]


class _Watched(NamedTuple):
    slot: Slot
    sample: Tensor
    memory: Callable[[], Any]


class Weights:
    def __init__(self) -> None:
        # A copy lives no longer than the memory that it was made from, so offloading frees it too.
        self._copies: WeakKeyDictionary[Any, dict[str, _Copy]] = WeakKeyDictionary()
        self._watched: dict[str, _Watched] = {}
        self._moves: Counter[str] = Counter()

    def copy(self, slot: Slot, kind: Hashable, work: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        """Each weight has one copy, of the kind that was asked for last."""
        if (weight := slot.weight) is None:
            return work()
        writes = None if weight.is_inference() else version(weight)
        identity = kind, id(weight), weight.storage_offset(), weight.shape, weight.stride(), weight.dtype, writes
        copies = self._copies.setdefault(weight.untyped_storage(), {})
        if not (copy := copies.get(slot.name)) or copy.of != identity:
            self.drop(slot.name)
            self.watch(slot)
            copy = copies[slot.name] = _Copy(identity, work())
        return copy.tensors

    def drop(self, name: str) -> None:
        for copies in list(self._copies.values()):
            copies.pop(name, None)

    def copy_bytes(self) -> dict[str, int]:
        return {name: sum(x.nbytes for x in c.tensors) for each in self._copies.values() for name, c in each.items()}

    def watch(self, slot: Slot) -> None:
        if (weight := slot.weight) is not None:
            self._watched[slot.name] = _Watched(slot, _sample(weight).clone(), ref(weight.untyped_storage()))

    def forget(self, name: str) -> None:
        self.drop(name)
        self._watched.pop(name, None)

    def forget_changed(self, within: str = "") -> list[str]:
        """The names of the weights whose values have changed. It waits once for each device."""
        batches: dict[Hashable, list[tuple[_Watched, Tensor, Tensor]]] = defaultdict(list)
        for name, watched in list(self._watched.items()):
            if (
                name.startswith(within)
                and self._moves[name] < _OFFLOADED
                and (weight := watched.slot.weight) is not None
            ):
                then = watched.sample.to(weight.device)
                batches[weight.device, then.dtype].append((watched, _sample(weight).to(then.dtype), then))
        changed = [x[0] for batch in batches.values() if _differ(batch) for x in batch if _differ([x])]
        moved = {x.slot.name for x in changed if x.memory() is None}
        for name in (x[0].slot.name for batch in batches.values() for x in batch) if moved or self._moves else ():
            self._moves[name] = self._moves[name] + 1 if name in moved else 0
        self._moves = +self._moves
        for watched in changed:
            self.forget(watched.slot.name)
        return [watched.slot.name for watched in changed]


def _differ(batch: Sequence[Any]) -> bool:
    now, then = (torch.cat([entry[side] for entry in batch]).view(torch.uint8) for side in (1, 2))  # NaN equals NaN
    return now.shape != then.shape or not torch.equal(now, then)


def _sample(weight: Tensor) -> Tensor:
    matrix = weight.detach() if weight.is_contiguous() else weight.detach().t().contiguous()
    step = _step(*matrix.shape)
    return matrix.as_strided([matrix.numel() // step], [step])


@cache
def _step(rows: int, columns: int) -> int:
    return next(step for step in range(min(rows, columns), 0, -1) if math.gcd(step, columns) == 1)
