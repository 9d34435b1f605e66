"""Calls of a user's model that must leave no trace."""

import copy
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from rewriter._torch import pytree
from rewriter.numerics.liveness import require_live_devices
from rewriter.numerics.snapshot import Generator, Snapshot, global_generators

_NOT_THE_MODELS = {"torch", "rewriter", *sys.stdlib_module_names}
_CONTAINERS = (list, dict, set, deque, defaultdict, OrderedDict, Counter)
_DEPTH = 7  # references from a module to a helper's state; what lies further away belongs to the application


@contextmanager
def dry_run(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Iterator[tuple[Any, Any]]:
    """Gives copies of the arguments for a call that leaves no trace in them, the model or the random state."""
    leaves = pytree.tree_leaves((args, kwargs))
    with leaving_no_trace(nn.ModuleList([model, *(x for x in leaves if isinstance(x, nn.Module))]), leaves):
        yield copied((args, kwargs or {}))


@contextmanager
def leaving_no_trace(model: nn.Module, inputs: Sequence[Any] = ()) -> Iterator[None]:
    """Undoes changes to the model's attributes, to its tensors other than parameters, and to the random state."""
    modules, torchs_own = list(model.modules()), vars(nn.Module())
    own = [(m, name, x) for m in modules for name, x in vars(m).items() if name not in torchs_own]
    buffers = [(m, *named) for m in modules for named in m.named_buffers(recurse=False, remove_duplicate=False)]
    # The model gets copies of these. A helper's tensors cannot be swapped, so their values are put back.
    swapped = [*buffers, *(entry for entry in own if type(entry[2]) is torch.Tensor)]
    reached = list(_reached([x for *_, x in own]))
    spared = {id(x) for *_, x in swapped} | _offloaded_weights([model, *model.children()], reached)
    snapshot = Snapshot(
        [x for x in reached if id(x) not in spared and _holds_values(x)],
        [
            *global_generators([*inputs, *model.parameters(), *model.buffers()]),
            *filter(None, map(Generator.of, reached)),
        ],
        [x for x in (*map(vars, modules), *reached) if type(x) in _CONTAINERS],
    )
    try:
        with torch.no_grad():
            for owner, name, tensor in swapped:
                setattr(owner, name, tensor.clone())
            yield
    except Exception as error:  # a search may go on after it
        require_live_devices([*inputs, *model.parameters()], error)
        raise
    finally:
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer)
        snapshot.restore()


def _reached(things: list[Any]) -> Iterator[Any]:
    """These, and what is inside them and inside helper objects, such as the hooks of a step cache."""
    seen: set[int] = set()
    for _ in range(_DEPTH):
        level = {id(x): _as_state(x) for x in things if id(x) not in seen}
        seen |= level.keys()
        yield from level.values()
        holders = (x for x in level.values() if type(x) in (*_CONTAINERS, tuple))
        things = [item for x in holders for item in (x.values() if isinstance(x, dict) else x)]


def _as_state(thing: Any) -> Any:
    is_a_helper = type(thing).__module__.partition(".")[0] not in _NOT_THE_MODELS or isinstance(thing, SimpleNamespace)
    has_own = is_a_helper and not isinstance(thing, nn.Module | torch.Tensor | type)
    return getattr(thing, "__dict__", thing) if has_own else thing


def _offloaded_weights(models: Iterable[nn.Module], reached: Sequence[Any]) -> set[int]:
    """An offload hook holds all the weights once more, under the parameters themselves or under their paths."""
    paths = {path for model in models for path, _ in model.named_parameters(remove_duplicate=False) if "." in path}
    entries = (entry for x in reached if isinstance(x, dict) for entry in list(x.items()))
    return {id(x) for key, x in entries if isinstance(key, nn.Parameter) or (isinstance(key, str) and key in paths)}


def _holds_values(x: Any) -> bool:
    is_plain = type(x) is torch.Tensor and not x.requires_grad and x.layout == torch.strided and not x.is_meta
    return is_plain and 0 not in x.stride() and x.untyped_storage().nbytes() > 0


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
