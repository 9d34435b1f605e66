"""Dynamo's guards get a plain tensor without memory for each lazy one, so the first block's trace serves the rest."""

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from rewriter._torch.tensors import become
from rewriter.parallel.lazy import Lazy, gather_all
from rewriter.parallel.team import current_team

_lazies = ContextVar[dict[int, Tensor] | None]("lazies", default=None)  # by the `id` of what stands in for each


def with_hollow_tensors(run: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
    """Only guards see them. A graph gets the lazy ones back, and a call that has to be traced gathers and starts again.

    So does one with a lazy tensor inside a list or an object, which the block may change and so cannot be copied.
    """
    lazies = {id(x): x for x in (*args, *kwargs.values()) if type(x) is Lazy and current_team.get()}
    if not lazies:
        return run(args, kwargs)
    hollow = {key: _hollow_like(x) for key, x in lazies.items()}
    pairs = [(weakref.ref(hollow[key]), x) for key, x in lazies.items()]
    token = _lazies.set({id(hollow[key]): x for key, x in lazies.items()})
    try:
        result = lazy_again(
            run(tuple(hollow.get(id(x), x) for x in args), {name: hollow.get(id(x), x) for name, x in kwargs.items()})
        )
    except BaseException:
        for x in hollow.values():  # a debugger would read them in the traceback
            become(x, torch.empty_like(x, device="meta"))
        raise
    finally:
        _lazies.reset(token)
    hollow.clear()
    for reference, lazy in pairs:
        if (kept := reference()) is not None:  # the block has stored its argument
            gather_all(lazy, touched_at="")
            become(kept, lazy.detach())
    return result


def lazy_again(values: Any) -> Any:
    """One value, or a tuple of them."""
    if not (lazies := _lazies.get()):
        return values
    return tuple(lazies.get(id(x), x) for x in values) if type(values) is tuple else lazies.get(id(values), values)


def _hollow_like(x: Tensor) -> Tensor:
    hollow = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
    hollow.untyped_storage().resize_(0)
    return hollow
