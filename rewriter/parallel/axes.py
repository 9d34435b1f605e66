"""Along which axes each operator acts on every index alone. One that is not listed here does so along none."""

import operator
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from rewriter import ops
from rewriter._torch import OpOverload, pytree
from rewriter._torch.tensors import size_hint
from rewriter.ir.nodes import arguments, aten, axis_order, is_reshape, is_tensor, operator_name, same_size, value
from rewriter.ops.op import Op

Sources = dict[str, int]  # by parameter: the axis that an axis of the result comes from. The others are needed whole.
_Rule = Callable[[Node, int], Sources | None]
_PARTS = ("split", "split_with_sizes", "chunk", "tensor_split")
_UNTAGGED = """
    to type_as contiguous clone alias detach dropout polar complex real imag conj resolve_conj where masked_fill
    zeros_like ones_like full_like silu gelu mish softplus leaky_relu elu hardswish hardtanh relu6 clip square rsub
    __and__ __or__ __invert__ floor_divide expand_as expand broadcast_to
"""
_KIND_READS = {"type_as": "other", "to": "other"} | {f"new_{x}": "self" for x in ("empty", "full", "ones", "zeros")}


class Window(NamedTuple):
    """Along one axis, `inner` is the part of `outer` that begins at `offset`."""

    outer: Node
    inner: Node
    offset: Any


def like(node: Node) -> Tensor:
    """Its value, or one of them."""
    return pytree.tree_leaves(value(node))[0]


def order_of(x: Tensor) -> list[int]:
    """Of its axes in memory. One that is expanded, or has one index, stays where it is."""
    axes = [axis for axis in range(x.dim()) if size_hint(x.size(axis)) > 1 and size_hint(x.stride(axis))]
    moved = iter(sorted(axes, key=lambda axis: -size_hint(x.stride(axis))))
    return [next(moved) if axis in axes else axis for axis in range(x.dim())]


def can_be_split(node: Node, axis: int) -> bool:
    values = pytree.tree_leaves(value(node))
    if not values or not all(isinstance(x, Tensor) and x.layout == torch.strided and x.dim() > axis for x in values):
        return False
    return not has_free_unbacked_symbols(values) and size_hint(values[0].size(axis)) > 1


def kind_read(node: Node) -> str:
    """The parameter of which only the dtype and the device count, if it has one."""
    return _KIND_READS.get(operator_name(node), "")


def sources(node: Node, axis: int) -> Sources | None:
    """None if an index of the result's axis may depend on other indices, or on its own position."""
    if node.target is operator.getitem:
        return {"items": axis} if isinstance(value(node.args[0]), list | tuple) else None
    if not isinstance(node.target, OpOverload) or has_free_unbacked_symbols(value(node.all_input_nodes)):
        return None
    if op := Op.of(node):
        return _OF_OPS[op](node, axis) if op in _OF_OPS else None
    if node.target.namespace != "aten":
        return None
    rule = _reshape if is_reshape(node) else _permute if axis_order(node) else _OF_ATEN.get(operator_name(node))
    rule = rule or (_broadcast if torch.Tag.pointwise in node.target.tags else None)
    return rule(node, axis) if rule else None


def operands(node: Node) -> dict[str, Any]:
    return {"items": node.args[0]} if node.target is operator.getitem else arguments(node)


def windows(node: Node, axis: int) -> list[Window]:
    """If it joins tensors along the axis, or takes a run of one."""
    is_an_item = node.target is operator.getitem
    call: Any = node.args[0] if is_an_item else node
    if not isinstance(call.target, OpOverload) or has_free_unbacked_symbols(value(call.all_input_nodes)):
        return []
    name, given = operator_name(call), arguments(call)
    if call.target.namespace != "aten" or not isinstance(given.get("dim"), int) or _dims(call, like(node)) != [axis]:
        return []
    if is_an_item and name in _PARTS and not any(map(is_tensor, pytree.tree_leaves(call.args[1:]))):
        offset = sum(x.size(axis) for x in value(call)[: value(node.args[1])])
        return [Window(given["self"], node, offset)] if _are_in_a_row(call, axis) else []
    if name in ("cat", "concat") and _have_rank(given["tensors"], like(node).dim()):
        sizes = [x.size(axis) for x in value(given["tensors"])]
        return [Window(node, part, sum(sizes[:index])) for index, part in enumerate(given["tensors"])]
    if name in ("slice", "narrow") and given.get("step", 1) == 1 and not is_tensor(given["start"]):
        start = value(given["start"])
        start = 0 if start is None else start if start >= 0 else start + value(given["self"]).size(axis)
        return [Window(given["self"], node, start)] if start >= 0 else []
    return []


def _are_in_a_row(parts: Node, axis: int) -> bool:
    """Those of `tensor_split` may overlap."""
    return same_size(sum(x.size(axis) for x in value(parts)), value(parts.args[0]).size(axis))


def _have_rank(tensors: Sequence[Node], rank: int) -> bool:
    return all(x.dim() == rank for x in value(tensors))


def _first(node: Node) -> tuple[str, Tensor]:
    name, arg = next(iter(arguments(node).items()))
    return name, pytree.tree_leaves(value(arg))[0]


def _dims(node: Node, of: Tensor) -> list[int] | None:
    """The axes that it works along. None stands for all, or for unknown ones."""
    given = arguments(node)
    dims = pytree.tree_leaves(given.get("dim", given.get("dims")))
    return [x % max(of.dim(), 1) for x in dims] if dims and all(isinstance(x, int) for x in dims) else None


def _aligned(node: Node, axis: int, names: Sequence[str]) -> Sources:
    """Those of the named operands that have the axis, counted from the end, and do not broadcast along it."""
    out, given = like(node), arguments(node)
    found = {name: axis - out.dim() + value(given[name]).dim() for name in names if is_tensor(given[name])}
    return {name: x for name, x in found.items() if x >= 0 and same_size(value(given[name]).size(x), out.size(axis))}


def _broadcast(node: Node, axis: int) -> Sources:
    return _aligned(node, axis, [name for name in arguments(node) if name != kind_read(node)])


def _rows(node: Node, axis: int) -> Sources | None:
    """It works on the last axis, and its other operands broadcast."""
    return _broadcast(node, axis) if axis < like(node).dim() - 1 else None


def _rows_of_the_first(node: Node, axis: int) -> Sources | None:
    """Its other operands are weights."""
    given = arguments(node)
    has_matrices = value(given["weight"]).dim() == 2 if node.target == aten.linear.default else True
    inner = len(given.get("normalized_shape", [None]))
    return {_first(node)[0]: axis} if has_matrices and axis < like(node).dim() - inner else None


def _other_axes(node: Node, axis: int) -> Sources | None:
    """It works along its `dim`, and keeps the rank."""
    (name, first), given = _first(node), arguments(node)
    dims, is_alike = _dims(node, first), _have_rank(pytree.tree_leaves(given[name]), like(node).dim())
    return {name: axis} if dims and is_alike and axis not in dims else None


def _reduction(node: Node, axis: int) -> Sources | None:
    name, first = _first(node)
    if (dims := _dims(node, first)) is None:
        return _broadcast(node, axis) if "other" in arguments(node) else None  # as in `max(a, b)`
    if first.dim() == like(node).dim():
        return None if axis in dims else {name: axis}
    return {name: [x for x in range(first.dim()) if x not in dims][axis]}


def _stack(node: Node, axis: int) -> Sources | None:
    new = arguments(node)["dim"] % like(node).dim()
    return None if axis == new else {"tensors": axis - (axis > new)}


def _permute(node: Node, axis: int) -> Sources:
    return {"self": axis_order(node)[axis]}


def _movedim(node: Node, axis: int) -> Sources:
    given, rank = arguments(node), like(node).dim()
    old, new = ([x % rank for x in pytree.tree_leaves(given[name])] for name in ("source", "destination"))
    rest = iter(x for x in range(rank) if x not in old)
    return {"self": [old[new.index(x)] if x in new else next(rest) for x in range(rank)][axis]}


def _reshape(node: Node, axis: int) -> Sources | None:
    """The axis has to come through in one piece."""
    out, first = like(node), _first(node)[1]
    for old in range(first.dim()):
        pairs = (first.size(old), out.size(axis)), (prod(first.shape[:old]), prod(out.shape[:axis]))
        if all(size_hint(a) == size_hint(b) for a, b in pairs) and all(same_size(a, b) for a, b in pairs):
            return {"self": old} | ({"other": axis} if "other" in arguments(node) else {})
    return None


def _leading(node: Node, axis: int) -> Sources | None:
    """It adds or takes away the last axis."""
    name, first = _first(node)
    return {name: axis} if axis < min(first.dim(), like(node).dim()) else None


def _repeat(node: Node, axis: int) -> Sources | None:
    count = arguments(node)["repeats"][axis]
    return _aligned(node, axis, ["self"]) if isinstance(count, int) and count == 1 else None


def _pad(node: Node, axis: int) -> Sources | None:
    given, from_the_end = arguments(node), like(node).dim() - 1 - axis
    is_untouched = all(isinstance(x, int) and x == 0 for x in given["pad"][2 * from_the_end : 2 * from_the_end + 2])
    return {"self": axis} if is_untouched and given.get("mode", "constant") == "constant" else None


def _matmul(node: Node, axis: int) -> Sources | None:
    (left, right), from_the_end = list(arguments(node))[:2], axis - like(node).dim()
    if min(x.dim() for x in value(node.args[:2])) < 2:
        return None
    return _aligned(node, axis, {-1: [right], -2: [left]}.get(from_the_end, [left, right]))


def _embedding(node: Node, axis: int) -> Sources | None:
    return {"indices": axis} if axis < like(node).dim() - 1 else None


def _index_select(node: Node, axis: int) -> Sources:
    return {"index": 0} if _dims(node, like(node)) == [axis] else {"self": axis}


def _index(node: Node, axis: int) -> Sources | None:
    """With one tensor of integers, as when each token looks up its modulation."""
    *before, index = arguments(node)["indices"]
    if any(before) or index is None or value(index).dtype in (torch.bool, torch.uint8):
        return None
    start, rank = len(before), value(index).dim()
    return {"indices": axis - start} if start <= axis < start + rank else {"self": axis - (axis >= start) * (rank - 1)}


def query_axis(node: Node) -> int:
    return like(node).dim() - 2 if arguments(node)["heads_first"] else 1


def _attention(node: Node, axis: int) -> Sources | None:
    """Each query stands alone, and so does each item of a batch. The mask has its heads first in either layout."""
    given, rank = arguments(node), like(node).dim()
    if not _have_rank([given[name] for name in ("query", "key", "value")], rank):
        return None
    if axis == query_axis(node):
        has_rows = given["mask"] is not None and value(given["mask"]).dim() > 1
        has_rows = has_rows and same_size(value(given["mask"]).size(-2), like(node).size(axis))
        return {"query": axis} | ({"mask": value(given["mask"]).dim() - 2} if has_rows else {})
    return _aligned(node, axis, ["query", "key", "value", "mask"]) if axis < rank - 3 else None


def _each(rule: _Rule, names: str) -> dict[str, _Rule]:
    return dict.fromkeys(names.split(), rule)


_OF_OPS: dict[Op, _Rule] = {
    ops.attention: _attention,
    ops.gelu_mlp: _rows_of_the_first,
    **dict.fromkeys([ops.gated_residual, ops.swiglu], _broadcast),
    **dict.fromkeys([ops.rms_norm, ops.modulated_norm, ops.rope], _rows),
    ops.channel_rms_norm: lambda node, axis: None if axis == 1 else _broadcast(node, axis),
}
_OF_ATEN: dict[str, _Rule] = {
    **_each(_broadcast, _UNTAGGED),
    **_each(_rows_of_the_first, "linear layer_norm rms_norm"),
    **_each(_other_axes, f"cat concat slice narrow {' '.join(_PARTS)} softmax log_softmax cumsum glu flip roll"),
    **_each(_other_axes, "repeat_interleave sort topk"),
    **_each(_reduction, "sum mean var std var_mean amax amin max min argmax any all logsumexp select unbind"),
    **_each(_reduction, "norm linalg_vector_norm"),
    **_each(_leading, "view_as_real view_as_complex"),
    **_each(_pad, "pad constant_pad_nd"),
    **_each(_matmul, "matmul bmm mm"),
    **{"stack": _stack, "movedim": _movedim, "repeat": _repeat, "embedding": _embedding},
    **{"index_select": _index_select, "index": _index},
}
