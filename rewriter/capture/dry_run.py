"""Calls of a user's model that must leave no trace."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from rewriter.torch_internals import pytree

_NOT_THE_MODELS = {"torch", "rewriter", *sys.stdlib_module_names}


@contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Undoes changes to the model's attributes, to its tensors other than parameters, and to the CPU's random state."""
    modules, torchs_own = list(model.modules()), vars(nn.Module())
    own = [(m, name, x) for m in modules for name, x in vars(m).items() if name not in torchs_own]
    buffers = [(m, *named) for m in modules for named in m.named_buffers(recurse=False, remove_duplicate=False)]
    tensors = [*buffers, *(entry for entry in own if type(entry[2]) is torch.Tensor)]
    containers = [(x, x.copy()) for x in (*map(vars, modules), *_containers([x for *_, x in own]))]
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


def _containers(things: list[Any], depth: int = 7) -> Iterator[Any]:
    """Those that hold the state of the model's helper objects, such as the hooks of a step cache."""
    seen: set[int] = set()
    for _ in range(depth):
        level = {id(x): _contents(x) for x in things if id(x) not in seen}
        seen |= level.keys()
        yield from (x for x in level.values() if type(x) in (list, dict))
        things = [item for x in level.values() for item in (x.values() if isinstance(x, dict) else x)]


def _contents(thing: Any) -> Any:
    if type(thing) in (list, dict, tuple):
        return thing
    package = type(thing).__module__.partition(".")[0]
    is_state = package not in _NOT_THE_MODELS or isinstance(thing, SimpleNamespace)
    has_own = is_state and not isinstance(thing, nn.Module | type)
    return getattr(thing, "__dict__", ()) if has_own else ()


def _restore(current: Any, saved: Any) -> None:
    if isinstance(current, list):
        current[:] = saved
        return
    current.update(saved)
    for key in current.keys() - saved.keys():
        del current[key]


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
