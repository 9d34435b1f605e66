"""Calls of a user's model that must leave no trace."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from rewriter.torch_internals import pytree


@contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Undoes changes to the model's attributes and buffers, and to the CPU's random state."""
    modules = list(model.modules())
    attributes = [(vars(module), dict(vars(module))) for module in modules]
    buffers = [(m, *named) for m in modules for named in m.named_buffers(recurse=False, remove_duplicate=False)]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            for owner, name, buffer in buffers:
                setattr(owner, name, buffer.clone())
            yield
    finally:
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer)
        for current, saved in attributes:
            current.update(saved)
            for name in current.keys() - saved.keys():
                del current[name]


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
