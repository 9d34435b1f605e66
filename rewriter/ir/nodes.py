"""Questions about the nodes of an ATen graph and their fake values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_arg

from rewriter._torch import OpOverload
from rewriter._torch.operators import schema
from rewriter._torch.tensors import guessed_size

aten = torch.ops.aten
_trusting = ContextVar("trusting", default=False)

_CASTS = {aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.to.other, aten.type_as.default}
_WORKING_DTYPES = {torch.float16, torch.bfloat16, torch.float32}
_LIMITERS = {"nan_to_num", "clamp", "clamp_max", "clamp_min", "clip", "hardtanh", "maximum", "minimum", "fmax", "fmin"}
_RESHAPES = {
    aten.flatten.using_ints,
    aten.reshape.default,
    aten.reshape_as.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unflatten.int,
    aten.unsqueeze.default,
    aten.view.default,
    aten.view_as.default,
    aten.contiguous.default,
    aten.clone.default,
}


def value(arg: Any) -> Any:
    """`arg` with each node replaced by its fake tensor or symbolic number."""
    return map_arg(arg, lambda node: node.meta.get("val"))


def is_tensor(arg: Any) -> bool:
    return isinstance(arg, Node) and isinstance(value(arg), Tensor)


def source_of(node: Node) -> Node:
    """The tensor that a one-input operator works on."""
    source = node.args[0]
    assert isinstance(source, Node)
    return source


def operator_name(node: Node) -> str:
    return getattr(node.target, "__name__", node.name).partition(".")[0]


@cache
def defaults(op: OpOverload) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in schema(op).arguments}


def arguments(node: Node) -> dict[str, Any]:
    """A call's arguments by name, in the schema's order, whether written out, given by keyword or omitted."""
    assert isinstance(node.target, OpOverload)
    named = defaults(node.target)
    return {**named, **dict(zip(named, node.args, strict=False)), **node.kwargs}


def is_conversion(arg: Any) -> bool:
    """Whether `arg` changes at most the dtype of its source."""
    return isinstance(arg, Node) and arg.target in _CASTS and value(arg).device == value(arg.args[0]).device


def is_cast(arg: Any) -> bool:
    """Whether `arg` casts among fp16, bf16 and fp32. A cast to fp8, fp64 or an integer is part of the maths."""
    return is_conversion(arg) and {value(arg).dtype, value(arg.args[0]).dtype} <= _WORKING_DTYPES


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return torch.promote_types(wide, narrow) == wide


def is_widening(arg: Any) -> bool:
    return is_cast(arg) and holds(value(arg).dtype, value(arg.args[0]).dtype)


def is_reshape(arg: Any) -> bool:
    """Whether `arg` has its source's elements in the same order."""
    return isinstance(arg, Node) and arg.target in _RESHAPES


def tests_values(node: Node) -> bool:
    """Whether a call limits floating-point values or asks about them, as a model's defence against overflow does."""
    name = operator_name(node).removesuffix("_")
    has_floats = any(is_tensor(arg) and value(arg).is_floating_point() for arg in node.all_input_nodes)
    return has_floats and is_tensor(node) and (name in _LIMITERS or value(node).dtype == torch.bool)


def axis_order(term: Any) -> list[int]:
    """The permutation that `term` applies; empty if it is none."""
    target = getattr(term, "target", None)
    if not isinstance(term, Node) or target not in (aten.permute.default, aten.transpose.int, aten.mT.default):
        return []
    order = list(range(value(term).dim()))
    if target == aten.permute.default:
        return [order[axis] for axis in arguments(term)["dims"]]
    if len(order) > 1:
        a, b = (arguments(term).get("dim0", -1), arguments(term).get("dim1", -2))
        order[a], order[b] = order[b], order[a]
    return order


def same_size(a: int | torch.SymInt, b: int | torch.SymInt) -> bool:
    """Compares sizes. For symbolic ones the answer becomes a guard, so it holds whenever the graph runs."""
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    with disable_proxy_modes_tracing():
        equal = a == b
        return _trusting.get() if has_free_unbacked_symbols(equal) else bool(equal)


def trusted_size(size: torch.SymInt) -> int | None:
    """A likely value of a size that depends on the data, but only while that is trusted."""
    return guessed_size(size) if _trusting.get() else None


@contextmanager
def trusting_the_data() -> Iterator[None]:
    """In here, sizes that only the data can tell apart count as equal. That may explain a site, never rewrite one."""
    token = _trusting.set(True)
    try:
        yield
    finally:
        _trusting.reset(token)


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def with_rank(x: Tensor, rank: int) -> Tensor:
    """`x` with leading axes of size 1, as it broadcasts to `rank` axes."""
    return x[(None,) * (rank - x.dim())]


def broadcasts_to(small: Tensor, large: Tensor) -> bool:
    sizes = zip(reversed(small.shape), reversed(large.shape), strict=False)
    return small.dim() <= large.dim() and all(same_size(a, 1) or same_size(a, b) for a, b in sizes)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
