"""Tells which calls are likely to fare alike under Dynamo, so that sixty like blocks find out about a failure once."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from rewriter.capture.hook_chain import StandIn
from rewriter.torch_internals import hook_counts, pytree


def likeness(module: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """It leaves out the sizes of tensors and the numbers among the arguments, which change from call to call."""
    parts: list[Any] = [(type(part), hook_counts(part), _state(part)) for part in module.modules()]
    arguments = [type(x) if type(x) in (int, float) else _kind(x) for x in pytree.tree_leaves((args, kwargs))]
    return _kind(forward), tuple(parts), tuple(arguments), tuple(kwargs)


def _state(thing: Any, depth: int = 1) -> Hashable:
    fields = getattr(thing, "__dict__", {}).items()
    return tuple(
        (name, _kind(x, depth)) for name, x in fields if not name.startswith("_") and not isinstance(x, StandIn)
    )


def _kind(x: Any, depth: int = 0) -> Any:
    if x is None or isinstance(x, int | float | str):
        return x
    if isinstance(x, torch.Tensor):
        return type(x), x.dtype, x.dim()
    return getattr(x, "__code__", None) or (type(x), _state(x, depth - 1) if depth else None)
