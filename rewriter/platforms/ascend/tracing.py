"""Makes a trace of `npu` tensors agree with the device. All of it holds only while one of our regions is traced."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rewriter._torch import OpOverload, pytree
from rewriter._torch.dispatch import call_at, has_kernel, outside_tracing, set_tracing_kernel, tracing_kernel
from rewriter._torch.operators import WEIGHT_NORM, schema
from rewriter._torch.tensors import is_fake, size_hint, storage_id
from rewriter.ir.nodes import aten


@torch.library.custom_op("rewriter::npu_sdpa", mutates_args=())
def _opaque_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch_npu's SDPA, hidden from tracers: where no kernel takes it, it chooses its path at run time, as in eager."""
    operands = query, key, value, attn_mask, dropout_p, is_causal
    return F.scaled_dot_product_attention(*operands, scale=scale, enable_gqa=enable_gqa).contiguous()


@_opaque_sdpa.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # Grouped heads do not broadcast, and are fewer than the query's.
    others = [(*x.shape[:-3], torch.sym_max(query.size(-3), x.size(-3))) for x in (key, value) if _has_heads(query, x)]
    others += [x.shape[:-2] for x in (key, value) if not _has_heads(query, x)]
    return query.new_empty(*torch.broadcast_shapes(query.shape[:-2], *others), query.size(-2), value.size(-1))


def _has_heads(*tensors: Tensor) -> bool:
    return all(x.dim() > 2 for x in tensors)


@torch.library.custom_op("rewriter::npu_one_hot", mutates_args=())
def _opaque_one_hot(x: Tensor, num_classes: int) -> Tensor:
    return F.one_hot(x, num_classes)


@_opaque_one_hot.register_fake
def _(x: Tensor, num_classes: int) -> Tensor:
    return x.new_empty(*x.shape, num_classes)


def _one_hot(x: Tensor, num_classes: int = -1) -> Tensor:
    return aten.one_hot.default.decompose(x) if num_classes == -1 else _opaque_one_hot(x, num_classes)


@torch.library.custom_op("rewriter::npu_upsample", mutates_args=())
def _opaque_upsample(
    name: str, x: Tensor, size: Sequence[int] | None, corners: Sequence[bool], scales: Sequence[float] | None
) -> Tensor:
    return getattr(aten, name).vec(x, size, *corners, scales).contiguous()


@_opaque_upsample.register_fake
def _(name: str, x: Tensor, size: Sequence[int] | None, corners: Any, scales: Sequence[float] | None) -> Tensor:
    pairs = zip(x.shape[2:], scales or (), strict=False)
    scaled = (n * int(scale) if scale % 1 == 0 else torch.sym_int(n * scale) for n, scale in pairs)
    return x.new_empty(*x.shape[:2], *(size or scaled))


def _upsample(name: str, x: Tensor, size: Any, *rest: Any) -> Tensor:
    return _opaque_upsample(name, x, size, rest[:-1], rest[-1])


_UPSAMPLES = [
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
]

# torch_npu runs the first four above the fake tensors, where they read concrete sizes, which fixes them, or try to
# launch. A tracer takes an upsampling apart, into many launches.
_KEY = torch.DispatchKey.AutogradPrivateUse1
_TRACEABLE: dict[OpOverload, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: _opaque_sdpa,
    aten.one_hot.default: _one_hot,
    **{op: op.decompose for op in (aten.fill_diagonal_.default, WEIGHT_NORM)},
    **{getattr(aten, name).vec: partial(_upsample, name) for name in _UPSAMPLES},
}

_in_region = ContextVar("in_region", default=False)


def _dispatch(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """The traceable form inside a region, and the usual one for other threads, which may be tracing meanwhile."""
    if _in_region.get():
        return _TRACEABLE[op](*args, **kwargs)
    return call_at(_KEY, op, *args, **kwargs) if has_kernel(op, _KEY.name) else op.decompose(*args, **kwargs)


class _Overrides:
    """Registers the traceable forms for as long as any thread is in a region."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._registered: list[OpOverload] = []

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            for op in [op for op in _TRACEABLE if not tracing_kernel(op, _KEY)]:
                set_tracing_kernel(op, _KEY, partial(_dispatch, op))
                self._registered.append(op)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            while self._registered and not self._users:
                set_tracing_kernel(self._registered.pop(), _KEY, None)


_overrides = _Overrides()


@contextmanager
def keeping_sizes_symbolic(is_wanted: bool = True) -> Iterator[None]:
    if "torch_npu" not in sys.modules:
        yield
        return
    token = _in_region.set(is_wanted)
    try:
        with _overrides:
            yield
    finally:
        _in_region.reset(token)


def as_on_the_device(operator: OpOverload, arguments: Any, result: Any) -> Any:
    """A fake result with torch_npu's strides: contiguous, but for copies, where PyTorch keeps the operands' order."""

    def laid_out(x: Tensor) -> Tensor:
        if not is_fake(x) or x.layout != torch.strided or (x.device.type != "npu" and operator.namespace != "npu"):
            return x
        if _is_in_order(x) or _chooses_its_layout(operator) or _aliases(x, arguments) or _keeps_order(x.device):
            return x
        with x.fake_mode:  # type: ignore[attr-defined]
            return x.new_empty(x.shape)

    return pytree.tree_map_only(Tensor, laid_out, result) if operator.namespace in ("aten", "npu") else result


def _is_in_order(x: Tensor) -> bool:
    """Whether the strides descend. It goes by their hints, so as to add no guard."""
    strides = [size_hint(stride) for size, stride in zip(x.shape, x.stride(), strict=True) if size_hint(size) != 1]
    return None in strides or strides == sorted(strides, reverse=True)


@cache
def _chooses_its_layout(operator: OpOverload) -> bool:
    names = {argument.name for argument in schema(operator).arguments}
    return not names.isdisjoint(["memory_format", "stride", "physical_layout"])


def _aliases(x: Tensor, arguments: Any) -> bool:
    given = (y for y in pytree.tree_leaves(arguments) if isinstance(y, Tensor) and y.layout == torch.strided)
    return storage_id(x) in map(storage_id, given)


@cache
def _keeps_order(device: torch.device) -> bool:
    """Whether torch_npu keeps an operand's memory order. No release that was tried does, but a later one may."""
    with outside_tracing():
        return device.type == "npu" and not torch.empty(2, 2, device=device).T.neg().is_contiguous()
