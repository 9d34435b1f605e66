"""Tells which calls are likely to fare alike under Dynamo, so that sixty like blocks find out about a failure once."""

from collections.abc import Hashable
from itertools import islice
from typing import Any

import torch
from torch import nn

from rewriter._torch import pytree
from rewriter._torch.modules import hook_counts, written_class
from rewriter.runtime.stand_in import COPY_HOOKS, SESSION, StandIn

_BOOKKEEPING = {*vars(nn.Module()), *COPY_HOOKS, SESSION} - {"training"}
_MOST_ITEMS = 32


def signature(module: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """It leaves out the sizes of tensors and the numbers among the arguments, which change from call to call."""
    parts: list[Any] = [(written_class(type(part)), hook_counts(part), _state(part)) for part in module.modules()]
    arguments: list[Any] = [
        type(x) if type(x) in (int, float) else _kind(x) for x in pytree.tree_leaves((args, kwargs))
    ]
    return _kind(forward), tuple(parts), tuple(arguments), tuple(kwargs)


def _state(thing: Any, depth: int = 2) -> Any:
    fields = getattr(thing, "__dict__", {}).items()
    own = ((name, x) for name, x in fields if name not in _BOOKKEEPING and not isinstance(x, StandIn))
    return tuple((name, _kind(x, depth)) for name, x in own)


def _kind(x: Any, depth: int = 0) -> Any:
    if x is None or isinstance(x, int | float | str):
        return x
    if isinstance(x, torch.Tensor):
        return type(x), x.dtype, x.dim()
    if depth and isinstance(x, dict | list | tuple):
        items = islice(x.values() if isinstance(x, dict) else x, _MOST_ITEMS)
        return tuple(_kind(item, depth - 1) for item in items)
    return getattr(x, "__code__", None) or (type(x), _state(x, depth - 1) if depth else None)
