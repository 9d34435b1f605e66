"""What a block hands on in place of a whole tensor. Once any other code touches it, it is that tensor."""

import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rewriter._torch import pytree
from rewriter._torch.dispatch import without_function_overrides
from rewriter._torch.tensors import become, wrapper_like
from rewriter.errors import RewriteError
from rewriter.ir.boundary import Layout
from rewriter.ir.unit import NOT_THE_USERS

_PROPERTIES = (
    "shape",
    "ndim",
    "dtype",
    "device",
    "layout",
    "requires_grad",
    "is_cpu",
    "is_cuda",
    "is_meta",
    "is_nested",
)
_METHODS = ("size", "dim", "numel", "__len__", "stride", "is_contiguous", "is_floating_point", "element_size")
_METADATA = {*(getattr(Tensor, name).__get__ for name in _PROPERTIES), *(getattr(Tensor, name) for name in _METHODS)}


class Lazy(Tensor):
    """It has the whole's sizes and strides, and no memory."""

    def as_subclass(self, cls: Any) -> Any:
        gather_all(self, _callers_line())  # this method asks no override
        return Tensor.as_subclass(self, cls)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.to and type(args[0]) is Lazy and _changes_nothing(*args, **kwargs):
            return args[0]
        if func not in _METADATA and gather_all((args, kwargs), touched_at=_callers_line()):
            return func(*args, **kwargs)
        with without_function_overrides():
            return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For native code, and for callers that have turned the above off."""
        if not gather_all((args, kwargs), touched_at=_callers_line()):
            raise RewriteError(f"{func} was given a tensor that is split among the ranks, and cannot gather it")
        return func(*args, **(kwargs or {}))


class Shard:
    """This rank's rows of a result. It may outlive its lazy tensor, since other ranks may still ask for theirs."""

    def __init__(self, local: Tensor, layout: Layout, order: Sequence[int], gather: "Callable[[Shard], None]") -> None:
        self.local, self.layout, self.order, self._gather = local, layout, order, gather
        self.on_touch: Callable[[Shard, str], None] = lambda shard, source: None
        self._lazy: Callable[[], Tensor | None] = lambda: None
        self._is_for_inference = torch.is_inference_mode_enabled()

    def lazy(self) -> Tensor:
        shape = [sum(self.layout.lengths) if i == self.layout.axis else size for i, size in enumerate(self.local.shape)]
        like = torch.empty_permuted(shape, list(self.order), dtype=self.local.dtype, device="meta")
        lazy = wrapper_like(Lazy, like, self.local.device)
        vars(lazy)[_SHARD], self._lazy = self, weakref.ref(lazy)
        return lazy

    @property
    def is_in_use(self) -> bool:
        return self._lazy() is not None

    def gather(self, touched_at: str | None = None) -> None:
        if touched_at is not None:
            self.on_touch(self, touched_at)
        self._gather(self)

    def fill(self, whole: Callable[[], Tensor]) -> None:
        if (lazy := self._lazy()) is not None:
            with torch.inference_mode(self._is_for_inference):
                become(lazy, whole().detach())
            del vars(lazy)[_SHARD]
            self._lazy = lambda: None


_SHARD = "_rewriter_shard"


def shard_of(x: Any) -> Shard | None:
    return vars(x)[_SHARD] if type(x) is Lazy else None


def gather_all(values: Any, touched_at: str | None = None) -> bool:
    """Returns whether any of them was lazy."""
    shards = dict.fromkeys(filter(None, map(shard_of, pytree.tree_leaves(values))))
    for shard in shards:
        shard.gather(touched_at)
    return bool(shards)


def _changes_nothing(x: Tensor, *args: Any, **kwargs: Any) -> bool:
    """As when an offload hook sends it to the device that it is on."""
    if any(isinstance(arg, Tensor | torch.memory_format) for arg in (*args, *kwargs.values())):
        return False
    return (probe := torch.empty(0, dtype=x.dtype, device=x.device)).to(*args, **kwargs) is probe


def _callers_line() -> str:
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    return next((f"{file}:{line}" for file, line in frames if not file.startswith(NOT_THE_USERS)), "")
