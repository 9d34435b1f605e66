"""Runs any PyTorch code in higher precision, widening each weight only while it is used."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rewriter._torch import TorchDispatchMode, pytree
from rewriter._torch.operators import schema
from rewriter.numerics.liveness import require_live_devices

_HALVES = (torch.float16, torch.bfloat16)


@contextmanager
def higher_precision(results: Any) -> Iterator[None]:
    """Half precision becomes fp32; if there is none in `results`, fp32 becomes fp64 where the device has it."""
    tensors = [x for x in pytree.tree_leaves(results) if isinstance(x, Tensor)]
    wider = dict.fromkeys(_HALVES, torch.float32)
    if all(x.dtype not in _HALVES and x.device.type in ("cpu", "cuda") for x in tensors):
        wider = dict.fromkeys([*_HALVES, torch.float32], torch.float64) | {torch.complex64: torch.complex128}

    def widen(x: Any) -> Any:
        if isinstance(x, torch.dtype):
            return wider.get(x, x)
        return x.to(wider[x.dtype]) if isinstance(x, Tensor) and x.dtype in wider else x

    with _Functions(widen), _Operators(widen):
        yield


class _Functions(TorchFunctionMode):
    """Some, such as convolutions and SDPA, compare their operands' dtypes before a dispatch mode sees them."""

    def __init__(self, widen: Callable[[Any], Any]) -> None:
        super().__init__()
        self._widen = widen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError as error:
            writes = getattr(func, "__name__", "_").partition(".")[0].endswith("_") or "out" in (kwargs or {})
            if writes or isinstance(error, torch.OutOfMemoryError):
                raise
            require_live_devices(args, error)
        args, kwargs = pytree.tree_map(self._widen, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Operators(TorchDispatchMode):
    def __init__(self, widen: Callable[[Any], Any]) -> None:
        super().__init__()
        self._widen = widen

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Views and writes must reach the tensor itself, and a vendor's operator may not take a wider dtype.
        if op.is_view or schema(op).is_mutable:
            return op(*args, **(kwargs or {}))
        if op.namespace not in ("aten", "rewriter"):
            args, kwargs = pytree.tree_map_only(Tensor, _at_most_fp32, (args, kwargs or {}))
            return op(*args, **kwargs)
        args, kwargs = pytree.tree_map(self._widen, (args, kwargs or {}))
        return op(*args, **kwargs)


def _at_most_fp32(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x
