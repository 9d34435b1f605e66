"""Undoes a run. Every extra run of a graph or a model starts from a snapshot, and is put back to one."""

import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from rewriter._torch import pytree
from rewriter.ir.effects import Effects
from rewriter.ops.links import on_each_rank


class Generator(NamedTuple):
    """A source of random numbers."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]

    @classmethod
    def of(cls, x: Any) -> "Generator | None":
        if isinstance(x, torch.Generator | numpy.random.RandomState):
            return cls(x.get_state, x.set_state)
        if isinstance(x, numpy.random.Generator):
            return cls(partial(getattr, x.bit_generator, "state"), partial(setattr, x.bit_generator, "state"))
        return cls(x.getstate, x.setstate) if type(x) is random.Random else None


def global_generators(values: Iterable[Any]) -> list[Generator]:
    """Python's, NumPy's, and torch's for the CPU, the current accelerator and the device of each of the values."""
    found = [
        Generator(random.getstate, random.setstate),
        Generator(partial(numpy.random.get_state, legacy=False), numpy.random.set_state),
        Generator(torch.get_rng_state, torch.set_rng_state),
    ]
    devices = {x.device for x in values if isinstance(x, Tensor) and x.device.type not in ("cpu", "meta")}
    for kind in ("cuda", "npu"):  # an offloaded model has no tensor there between its calls
        if hasattr(torch, kind) and getattr(torch, kind).is_initialized():
            devices.add(torch.device(kind, getattr(torch, kind).current_device()))
    for device in devices:
        module = torch.get_device_module(device)
        found.append(Generator(partial(module.get_rng_state, device), partial(module.set_rng_state, device=device)))
    return found


class Snapshot:
    """The values of some tensors, the states of some generators, and the items of some lists, dicts and sets."""

    def __init__(
        self, tensors: Sequence[Tensor], generators: Sequence[Generator], containers: Iterable[Any] = ()
    ) -> None:
        self._tensors, self._generators = tensors, generators
        self.values = [x.detach().clone() for x in tensors]
        self._states = [generator.get_state() for generator in generators]
        self._containers = [(x, x.copy()) for x in containers]

    def retake(self) -> "Snapshot":
        return Snapshot(self._tensors, self._generators, (x for x, _ in self._containers))

    def has_the_random_state_of(self, other: "Snapshot") -> bool:
        pairs = zip(self._states, other._states, strict=True)
        return all(torch.equal(a, b) if isinstance(a, Tensor) else pickle.dumps(a) == pickle.dumps(b) for a, b in pairs)

    def restore(self) -> None:
        for container, items in self._containers:
            _restore_items(container, items)
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)
        for tensor, values in zip(self._tensors, self.values, strict=True):
            _restore_values(tensor, values)


def _restore_items(container: Any, items: Any) -> None:
    if isinstance(container, dict):  # without emptying it, since other threads may be reading it
        for key, item in items.items():
            container[key] = item
        for key in container.keys() - items.keys():
            del container[key]
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _restore_values(tensor: Tensor, values: Tensor) -> None:
    """An unchanged tensor is not written to: its memory may be read-only."""
    if (tensor.shape, tensor.device) != (values.shape, values.device) or tensor.is_meta:
        return
    if type(tensor) is not Tensor or not torch.equal(tensor, values):
        unexpanded = tuple(slice(None if stride else 1) for stride in tensor.stride())
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor[unexpanded].copy_(values[unexpanded])


class Outcome(NamedTuple):
    """All that one run of a graph leaves behind."""

    returned: Any
    seen: list[Any]  # the inputs that were written to and the results, as they were after the run
    state: Snapshot

    def settle(self) -> Any:
        """Leaves things as if that run had been the only one, and returns its result."""
        self.state.restore()
        return self.returned


class Replay:
    """Runs forms of one graph, each from the inputs' values and the random state that held when this was made."""

    def __init__(self, inputs: Sequence[Any], effects: Effects) -> None:
        self.inputs = inputs
        generators = global_generators(inputs) if effects.may_draw else []
        self.start = Snapshot([inputs[i] for i in effects.written], generators)

    def run(self, function: Callable[..., Any]) -> Outcome:
        self.rewind()
        (returned,), state = on_each_rank(partial(function, *self.inputs)), self.start.retake()
        results = pytree.tree_leaves(returned)
        if state.values:  # a result may be a view of such an input
            results = pytree.tree_map_only(Tensor, torch.clone, results)
        return Outcome(returned, [*state.values, *results], state)

    def rewind(self) -> None:
        self.start.restore()

    @contextmanager
    def rewound(self, candidate: str) -> Iterator[None]:
        """For a race's `around`."""
        self.rewind()
        yield


def private_inputs(inputs: Sequence[Any], written: Sequence[int]) -> list[Any]:
    """For runs that must not even touch the caller's tensors."""
    return [x.clone() if position in written else x for position, x in enumerate(inputs)]
