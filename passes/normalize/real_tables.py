"""Moves `view_as_real` up to where a complex table is made, so that the backend sees only real tensors.

A table that is an input of the graph is viewed as real before the backend's code is called.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rewriter.extend import HOIST, Memory, Refusal, Unit, arguments, aten, replace, require, source_of


def _real(table: Tensor) -> Tensor:
    require(table.is_complex() and not table.is_conj(), "a part of the table is real or conjugated")
    return torch.view_as_real(table)


def _reshape(table: Tensor, shape: list[int]) -> Tensor:
    return _real(table).reshape(*shape, 2)


def _convert(table: Tensor, dtype: torch.dtype, *_: Any) -> Tensor:
    return _real(table).to(dtype.to_real())


# `view_as_real(op(*args))` for each op.
_AS_PAIRS: dict[Any, Callable[..., Tensor]] = {
    aten.polar.default: lambda size, angle: torch.stack([size * angle.cos(), size * angle.sin()], -1),
    aten.complex.default: lambda re, im: torch.stack(torch.broadcast_tensors(re, im), -1),
    aten.view_as_complex.default: lambda pairs: pairs,
    aten.unsqueeze.default: lambda t, axis: _real(t).unsqueeze(axis % (t.dim() + 1)),
    aten.slice.Tensor: lambda t, axis, *span: aten.slice(_real(t), axis % t.dim(), *span),
    aten.select.int: lambda t, axis, index: _real(t).select(axis % t.dim(), index),
    aten.transpose.int: lambda t, a, b: _real(t).transpose(a % t.dim(), b % t.dim()),
    aten.index.Tensor: lambda t, indices: aten.index(_real(t), indices),
    aten.cat.default: lambda ts, axis: torch.cat([_real(t) for t in ts], axis % ts[0].dim()),
    aten.expand.default: lambda t, shape, _: _real(t).expand(*shape, 2),
    aten.view.default: _reshape,
    aten.reshape.default: _reshape,
    aten.to.dtype: _convert,
    aten.clone.default: lambda t, *_: _real(t).clone(),
    aten.contiguous.default: lambda t, *_: _real(t).contiguous(),
}


def _move_up(view: Node, memory: Memory) -> None:
    table = source_of(view)
    if table.op == "placeholder":
        view.meta[HOIST] = True
    elif table.target in _AS_PAIRS and not memory.writes_to([table, *table.all_input_nodes]):
        with suppress(Refusal):
            for node in replace(view, _AS_PAIRS[table.target], *arguments(table).values()):
                if node.target == aten.view_as_real.default:
                    _move_up(node, memory)


def real_tables(unit: Unit) -> None:
    memory = Memory(unit.graph)
    for view in unit.graph.find_nodes(op="call_function", target=aten.view_as_real.default):
        if view.users:
            _move_up(view, memory)
