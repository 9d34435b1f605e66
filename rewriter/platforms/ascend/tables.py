"""Widens RoPE tables in few launches. A `stack` of strided halves costs three, since CANN first copies each."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rewriter.ir.aliasing import writes
from rewriter.ir.edit import replace
from rewriter.ir.nodes import arguments, aten, is_cast, is_reshape, same_size, source_of, value
from rewriter.ir.passes import Pass, Stage
from rewriter.ir.prologue import HOIST
from rewriter.ir.refusal import Refusal, require
from rewriter.ir.unit import Unit

_MAY_KEEP_ALL = (aten.alias.default, aten.expand.default, aten.select.int, aten.slice.Tensor)


def _widen_tables(unit: Unit) -> None:
    """Joins the streams' pairs of cosines and sines first, and widens them all in one copy."""
    if writes(unit.graph):  # the replacement reads its operands later, and its results share memory
        return
    for join in unit.graph.find_nodes(op="call_function", target=aten.cat.default):
        parts, axis = arguments(join).values()
        halves = [half for part in parts if (half := _half_behind(part))]
        is_end_to_end = len(halves) == len(parts) and all(same_size(size, 1) for size in value(join).shape[:axis])
        if is_end_to_end and len({(which, value(pairs).dtype) for pairs, which in halves}) == 1:
            user = next(iter(join.users), join)
            last = user if len(join.users) == 1 and is_cast(user) else join
            _put(last, partial(_widened, value(last), halves[0][1]), [pairs for pairs, _ in halves])
    for stack in unit.graph.find_nodes(op="call_function", target=aten.stack.default):
        if half := _half_in(stack):
            _put(stack, partial(_widened, value(stack), half[1]), [half[0]])
        elif table := _doubled_by(stack):
            _put(stack, partial(_doubled, arguments(stack)["dim"]), table)


def _half_behind(part: Node) -> tuple[Node, int] | None:
    """It looks through views that keep all elements. Sizes are compared last, since that adds guards."""
    steps = [part]
    while is_reshape(steps[-1]) or steps[-1].target in _MAY_KEEP_ALL:
        steps.append(source_of(steps[-1]))
    half = _half_in(steps[-1])
    return half if half and all(same_size(value(step).numel(), value(part).numel()) for step in steps) else None


def _doubled_by(node: Node) -> Node | None:
    tables = arguments(node)["tensors"] if node.target == aten.stack.default and node.users else []
    return tables[0] if len(tables) == 2 and tables[0] is tables[1] else None


def _half_in(node: Node) -> tuple[Node, int] | None:
    """The pairs, and which half of each pair `node` repeats."""
    table = _doubled_by(node)
    if not table or table.target != aten.select.int or arguments(node)["dim"] not in (-1, value(table).dim()):
        return None
    pairs, axis, which = arguments(table).values()
    is_a_half = axis in (-1, value(table).dim()) and isinstance(which, int) and same_size(value(pairs).size(-1), 2)
    return (pairs, which) if is_a_half else None


def _doubled(axis: int, table: Tensor) -> Tensor:
    table = table.unsqueeze(axis)
    return table.expand([2 if i == axis % table.dim() else -1 for i in range(table.dim())]).contiguous()


def _widened(like: Tensor, which: int, tables: Sequence[Tensor]) -> Tensor:
    """For cosines and sines it differs only in its last views, so the prologue does the rest once."""
    rows = [table.reshape(-1, 2) for table in tables]
    pairs = (torch.cat(rows) if len(rows) > 1 else rows[0]).to(like.dtype)
    return _doubled(-1, pairs.t())[which].view(_sizes(like))


def _sizes(like: Tensor) -> list[int]:
    """A symbolic size is left for `view` to work out, since no input of the replacement need have it."""
    sizes = [size if isinstance(size, int) else -1 for size in like.shape]
    require(sizes.count(-1) < 2, "the table has several open sizes")
    return sizes


def _put(old: Node, function: Callable[..., Tensor], operand: Any) -> None:
    with suppress(Refusal):
        if (added := replace(old, function, operand)) and old.meta.get(HOIST):
            added[-1].meta[HOIST] = True


PASS = Pass("wide_tables", Stage.LOWER, _widen_tables)
