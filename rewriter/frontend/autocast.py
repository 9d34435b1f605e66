"""Takes calls out of the autocast blocks that a region opens, where no rule could rewrite them.

Most calls do the same outside. Others do once their operands are cast. Each of the rest keeps a block of its own.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from rewriter._torch import TorchDispatchMode, pytree
from rewriter._torch.dispatch import depends_on_values, on_fakes_alone

Block = Sequence[Any]  # the arguments of `torch.autocast`


def call_in(blocks: Sequence[Block], call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not (blocks := _changing(blocks)):
        return call(*args, **kwargs)
    if (inside := _work_of(blocks, call, args, kwargs)) is not None:
        if inside == _work_of((), call, args, kwargs):
            return call(*args, **kwargs)
        for dtype in {dtype for _, dtypes in inside[-1:] for dtype in dtypes if dtype.is_floating_point}:

            def with_casts(*args: Any, dtype: torch.dtype = dtype, **kwargs: Any) -> Any:
                args, kwargs = pytree.tree_map_only(Tensor, lambda x: _cast(x, dtype), (args, kwargs))
                return call(*args, **kwargs)

            if _unordered(inside) == _unordered(_work_of((), with_casts, args, kwargs)):
                return with_casts(*args, **kwargs)
    with _entered(blocks):
        return call(*args, **kwargs)


def ambient_blocks(inputs: Sequence[Any]) -> list[Block]:
    """Those that would put the autocast that holds now back in force, on the devices of the inputs."""
    devices = filter(torch.amp.is_autocast_available, {x.device.type for x in inputs if isinstance(x, Tensor)})
    return [(x, torch.get_autocast_dtype(x), True) for x in devices if torch.is_autocast_enabled(x)]


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if x.is_floating_point() and x.dtype != dtype else x


def _changing(blocks: Sequence[Block]) -> list[Block]:
    """For each kind of device the innermost, unless it asks for what holds anyway."""
    found: list[Block] = []
    for device, block in {block[0]: block for block in blocks}.items():
        is_on, dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
        wanted = next((x[1] for x in reversed(blocks) if x[0] == device and x[1]), dtype)
        if block[2] != is_on or (is_on and wanted != dtype):
            found.append((device, wanted, *block[2:]))
    return found


def _entered(blocks: Sequence[Block]) -> ExitStack:
    stack = ExitStack()
    for block in blocks:
        stack.enter_context(torch.autocast(*block))
    return stack


class _Work(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, list[torch.dtype]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace not in ("aten", "prim") or depends_on_values(func):
            raise NotImplementedError  # a custom operator's own code may heed autocast
        result = func(*args, **(kwargs or {}))
        dtypes = [x.dtype for x in pytree.tree_leaves((args, kwargs, result)) if isinstance(x, Tensor)]
        if dtypes and func.namespace == "aten":
            self.calls.append((func, dtypes))
        return result


def _work_of(blocks: Sequence[Block], call: Callable[..., Any], args: Any, kwargs: Any) -> list[Any] | None:
    """The operators that the call comes to, with their dtypes. None if they cannot be known."""
    try:
        with on_fakes_alone(), _entered(blocks):
            args, kwargs = pytree.tree_map_only(Tensor, Tensor.detach, (args, kwargs))
            with _Work() as work:
                call(*args, **kwargs)
    except Exception:
        return None
    return work.calls


def _unordered(work: list[Any] | None) -> list[str] | None:
    """Autocast casts the operands in an order of its own."""
    return None if work is None else sorted(map(str, work))
