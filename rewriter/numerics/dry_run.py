"""Calls of a user's model that must leave no trace."""

import copy
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from rewriter._torch import pytree

_NOT_THE_MODELS = {"torch", "rewriter", *sys.stdlib_module_names}
_CONTAINERS = (list, dict, set, deque, defaultdict, OrderedDict, Counter)
_MOST_BYTES = 1 << 28


@contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Undoes changes to the model's attributes, to its tensors other than parameters, and to the CPU's random state."""
    modules, torchs_own = list(model.modules()), vars(nn.Module())
    own = [(m, name, x) for m in modules for name, x in vars(m).items() if name not in torchs_own]
    buffers = [(m, *named) for m in modules for named in m.named_buffers(recurse=False, remove_duplicate=False)]
    tensors = [*buffers, *(entry for entry in own if type(entry[2]) is torch.Tensor)]
    reached = list(_reached([x for *_, x in own]))
    containers = [(x, x.copy()) for x in (*map(vars, modules), *reached) if type(x) in _CONTAINERS]
    generators = [(x, x.get_state()) for x in reached if isinstance(x, torch.Generator)]
    swapped = {id(x) for *_, x in tensors}
    inner = [(x, x.clone()) for x in _smallest(x for x in reached if id(x) not in swapped)]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            for owner, name, tensor in tensors:
                setattr(owner, name, tensor.clone())
            yield
    finally:
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer)
        for current, saved in containers:
            _restore(current, saved)
        for generator, state in generators:
            generator.set_state(state)
        for tensor, saved in inner:
            if (tensor.shape, tensor.device) == (saved.shape, saved.device) and not torch.equal(tensor, saved):
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(saved)


def _reached(things: list[Any], depth: int = 7) -> Iterator[Any]:
    """These, and what is inside them and inside helper objects, such as the hooks of a step cache."""
    seen: set[int] = set()
    for _ in range(depth):
        level = {id(x): _as_state(x) for x in things if id(x) not in seen}
        seen |= level.keys()
        yield from level.values()
        holders = (x for x in level.values() if type(x) in (*_CONTAINERS, tuple))
        things = [item for x in holders for item in (x.values() if isinstance(x, dict) else x)]


def _as_state(thing: Any) -> Any:
    is_a_helper = type(thing).__module__.partition(".")[0] not in _NOT_THE_MODELS or isinstance(thing, SimpleNamespace)
    has_own = is_a_helper and not isinstance(thing, nn.Module | torch.Tensor | type)
    return getattr(thing, "__dict__", thing) if has_own else thing


def _smallest(things: Iterable[Any]) -> Iterator[torch.Tensor]:
    """The tensors among them, up to a limit: a hook for offloading holds all the weights."""
    room = _MOST_BYTES
    tensors = (
        x
        for x in things
        if type(x) is torch.Tensor and not x.requires_grad and x.layout == torch.strided and not x.is_meta
    )
    for x in sorted(tensors, key=lambda x: x.nbytes):
        if (room := room - x.nbytes) >= 0 and 0 not in x.stride() and x.untyped_storage().nbytes():
            yield x


def _restore(current: Any, saved: Any) -> None:
    if isinstance(current, dict):
        for key, item in saved.items():
            current[key] = item
        for key in current.keys() - saved.keys():
            del current[key]
    else:
        current.clear()
        (current.update if isinstance(current, set) else current.extend)(saved)


def copied(inputs: Any) -> Any:
    """A call may change its inputs, such as a key-value cache. The copies also work outside inference mode."""
    leaves = pytree.tree_leaves(inputs)
    with torch.inference_mode(False):
        copies: dict[int, Any] = {id(x): x for x in leaves if isinstance(x, nn.Module)}
        copies |= {id(x): x.detach().clone() for x in leaves if isinstance(x, torch.Tensor)}
        for leaf in leaves:
            _share_what_cannot_be_copied(leaf, copies)
        return copy.deepcopy(inputs, copies)


def _share_what_cannot_be_copied(thing: Any, copies: dict[int, Any], depth: int = 4) -> None:
    """Such as a lock, an open file or a tensor in an autograd graph, but not the object that holds it."""
    try:
        copy.deepcopy(thing, dict(copies))
    except Exception:
        members = pytree.tree_leaves(getattr(thing, "__dict__", {})) if depth else []
        if isinstance(thing, torch.Tensor) or not members:
            copies[id(thing)] = thing.detach().clone() if isinstance(thing, torch.Tensor) else thing
            return
        copies[id(thing)] = thing  # meanwhile, for members that refer back to it, and for good if it still fails
        for member in members:
            _share_what_cannot_be_copied(member, copies, depth - 1)
        with suppress(Exception):
            others = {key: copied for key, copied in copies.items() if key != id(thing)}
            copies[id(thing)] = copy.deepcopy(thing, others)
