"""Puts back together what the dispatcher took apart before a recording saw it, since the rules know the whole calls."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from rewriter._torch.operators import FUSED_ATTENTION, FUSED_RMS_NORM, SOFTMAX, SOFTMAX_OF_SDPA, TO_COPY, UNSAFE_VIEW
from rewriter.ir.edit import replace
from rewriter.ir.nodes import aten, is_reshape, source_of, value
from rewriter.ir.refusal import Refusal

_sdpa = aten.scaled_dot_product_attention.default


def _cast(x: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return x.to(dtype or x.dtype)


_WHOLE: dict[str, Callable[..., Any]] = {
    "native_layer_norm": aten.layer_norm.default,
    FUSED_RMS_NORM: aten.rms_norm.default,
    TO_COPY: _cast,
    SOFTMAX: lambda x, axis, _: x.softmax(axis),
    # It stands for the SDPA that it is a step of. A recording is only searched, so the values do not matter.
    SOFTMAX_OF_SDPA: lambda scores, *_, **__: _sdpa(scores, scores, scores),
    **dict.fromkeys(FUSED_ATTENTION, lambda query, key, value, *_, **__: _sdpa(query, key, value, enable_gqa=True)),
}


def whole(operator: Any) -> Callable[..., Any]:
    """What gives the operator's first result as the model's own call would."""
    return _WHOLE.get(operator.overloadpacket.__name__, operator)


def join_matmuls(graph: Graph) -> None:
    """A `matmul` or a `linear` arrives as a product of flattened operands, viewed in the shape of the result."""
    for node in graph.find_nodes(op="call_function", target=aten.view.default):
        if (product := source_of(node)).target == aten.addmm.default and not product.kwargs:
            bias, rows, matrix = product.args
            with suppress(Refusal, RuntimeError):
                replace(node, lambda x, w, b: x @ w + b, _unflattened(rows, value(node).shape), matrix, bias)
    for node in graph.find_nodes(op="call_function", target=UNSAFE_VIEW):
        node.target, product, shape = aten.reshape.default, source_of(node), value(node).shape
        if product.target in (aten.mm.default, aten.bmm.default):
            left, right = (_unflattened(x, shape) for x in product.args[:2])
            with suppress(Refusal, RuntimeError):  # it was no matmul, and stays as it is
                replace(node, torch.matmul, left, right if product.target == aten.bmm.default else product.args[1])


def _unflattened(operand: Any, shape: torch.Size) -> Node:
    while is_reshape(operand) and (value(operand).dim() != len(shape) or operand.target == aten.clone.default):
        operand = source_of(operand)
    inner = source_of(operand) if is_reshape(operand) else operand  # with three axes, nothing was flattened
    return source_of(inner) if inner.target == aten.expand.default else operand
