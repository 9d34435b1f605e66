"""Copies of weights that are never stale, and a watch on the weights themselves.

A write through `.data`, as in a LoRA merge, moves no counter. So some numbers of each weight are compared on each step:
at least one from every row and every column. An NPU spends a launch on each such strided sample. There each step
compares every weight's first and last row, which are joined as they lie, and the weights take turns for the rest.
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
_TURNS = 32  # calls, in which each weight's strided sample is compared once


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
    samples: Sequence[Tensor]
    memory: Callable[[], Any]


class Weights:
    def __init__(self) -> None:
        # A copy lives no longer than the memory that it was made from, so offloading frees it too.
        self._copies: WeakKeyDictionary[Any, dict[str, _Copy]] = WeakKeyDictionary()
        self._watched: dict[str, _Watched] = {}
        self._moves: Counter[str] = Counter()
        self._turns: Counter[str] = Counter()  # by the part of the model that is looked at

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
            samples = [x.to(_home(weight), copy=True) for x in _samples(weight)]
            self._watched[slot.name] = _Watched(slot, samples, ref(weight.untyped_storage()))

    def forget(self, name: str) -> None:
        self.drop(name)
        self._watched.pop(name, None)

    def forget_changed(self, within: str = "") -> list[str]:
        """The names of the weights whose values have changed. It waits once for each device."""
        batches: dict[Hashable, list[tuple[_Watched, Tensor]]] = defaultdict(list)
        for name, watched in list(self._watched.items()):
            if (
                name.startswith(within)
                and self._moves[name] < _OFFLOADED
                and (weight := watched.slot.weight) is not None
            ):
                batches[weight.device, watched.samples[0].dtype].append((watched, weight))
        self._turns[within] += 1
        suspects = [x for batch in batches.values() if _differ(batch, self._turns[within]) for x in batch]
        changed = [x[0] for x in suspects if _differ([x])]
        moved = {x.slot.name for x in changed if x.memory() is None}
        for name in (x[0].slot.name for batch in batches.values() for x in batch) if moved or self._moves else ():
            self._moves[name] = self._moves[name] + 1 if name in moved else 0
        self._moves = +self._moves
        for watched in changed:
            self.forget(watched.slot.name)
        return [watched.slot.name for watched in changed]


def _differ(batch: Sequence[tuple[_Watched, Tensor]], turn: int = 0) -> bool:
    """The weights are on one device. A lone one always has its turn."""
    device, turns, pairs = batch[0][1].device, min(len(batch), _TURNS), list[tuple[Tensor, Tensor]]()
    for index, (watched, weight) in enumerate(batch):
        has_turn = (index - turn) % turns == 0
        which = slice(2, None) if _joins_strided(device) else slice(None if has_turn else 2)
        pairs += zip(_samples(weight)[which], watched.samples[which], strict=True)
    home = _home(batch[0][1])
    now = torch.cat([x.to(then.dtype) for x, then in pairs]).to(home).view(torch.uint8)  # as bytes, NaN equals NaN
    return not torch.equal(now, torch.cat([then.to(home) for _, then in pairs]).view(torch.uint8))


def _joins_strided(device: torch.device) -> bool:
    return device.type != "npu"


def _home(weight: Tensor) -> torch.device:
    """Where its samples are kept and compared."""
    return weight.device if _joins_strided(weight.device) else torch.device("cpu")


def _samples(weight: Tensor) -> list[Tensor]:
    """Its first and last row in memory, and a strided sample."""
    matrix = weight.detach() if weight.is_contiguous() else weight.detach().t().contiguous()
    step = _step(*matrix.shape)
    return [matrix[0], matrix[-1], matrix.as_strided([matrix.numel() // step], [step])]


@cache
def _step(rows: int, columns: int) -> int:
    return next(step for step in range(min(rows, columns), 0, -1) if math.gcd(step, columns) == 1)
