"""The operators of a graph whose tokens are split among ranks.

An axis of tokens is made of streams, such as a prompt's and a picture's, with the given `lengths`. Each rank holds
equally many rows of each stream, so that all run one graph at one size. Rows past a stream's end repeat its last token,
and are dropped wherever tokens meet. `after` is not read: it keeps a backend from reordering the collectives.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rewriter.errors import RewriteError
from rewriter.ops.links import Link, current_link


def rows_of(lengths: Sequence[Any], ranks: int) -> Any:
    """That a rank holds. A single row would broadcast, and so need a graph of its own: the second term adds to it.

    `max` would become a guard wherever a cache evaluates the expression in Python.
    """
    return sum((length + ranks - 1) // ranks + (ranks + 1) // (length + 1) for length in lengths)


@lru_cache(maxsize=32)
def _indices(lengths: tuple[int, ...], ranks: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The token in each row of each rank, and each token's place among all those rows."""
    tokens, places, start, first_row = [], [], 0, 0
    for length in lengths:
        rows, own = rows_of([length], ranks), torch.arange(length, device="cpu")
        padded = torch.arange(ranks * rows, device="cpu").clamp(max=length - 1)
        tokens.append((start + padded).clamp(min=0).view(ranks, rows))
        places.append(own // rows * rows_of(lengths, ranks) + first_row + own % rows)
        start, first_row = start + length, first_row + rows
    return torch.cat(tokens, 1).to(device), torch.cat(places).to(device)


def _selected(x: Tensor, axis: int, index: Tensor) -> Tensor:
    if x.is_complex():  # which an NPU cannot index
        return torch.view_as_complex(_selected(torch.view_as_real(x.resolve_conj()), axis, index))
    return x.index_select(axis, index).contiguous()


def part_of(x: Tensor, axis: int, lengths: Sequence[int], ranks: int, rank: int) -> Tensor:
    """One rank's rows, which may be a view."""
    rows = rows_of(lengths, ranks)
    if len(lengths) == 1 and (rank + 1) * rows <= lengths[0]:
        return x.narrow(axis, rank * rows, rows).contiguous()
    return _selected(x, axis, _indices(tuple(lengths), ranks, x.device)[0][rank])


def joined(parts: Tensor, axis: int, lengths: Sequence[int], order: Sequence[int] = ()) -> Tensor:
    """The whole, from a stack of all ranks' rows. Its axes lie in memory in the given order."""
    rows = parts.movedim(0, axis).flatten(axis, axis + 1)
    if len(lengths) == 1:
        return _in_order(rows.narrow(axis, 0, lengths[0]), order)
    return _in_order(_selected(rows, axis, _indices(tuple(lengths), len(parts), parts.device)[1]), order)


def _in_order(x: Tensor, order: Sequence[int]) -> Tensor:
    order = list(order or range(x.dim()))
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.dim())])


def _link() -> Link:
    if link := current_link.get():
        return link
    raise RewriteError("a graph whose tokens are split runs only under optimize(model, parallel=True)")


def _resized(x: Tensor, sizes: dict[int, Any], order: Sequence[int] = ()) -> Tensor:
    shape, order = [sizes.get(axis, size) for axis, size in enumerate(x.shape)], list(order or range(x.dim()))
    return x.new_empty([shape[axis] for axis in order]).permute([order.index(axis) for axis in range(x.dim())])


@torch.library.custom_op("rewriter::shard", mutates_args=())
def shard(x: Tensor, axis: int, lengths: Sequence[int], ranks: int) -> Tensor:
    """This rank's rows of a tensor that every rank has."""
    return part_of(x, axis, lengths, ranks, _link().rank).clone()


@shard.register_fake
def _(x: Tensor, axis: int, lengths: Sequence[int], ranks: int) -> Tensor:
    return _resized(x, {axis: rows_of(lengths, ranks)})


@torch.library.custom_op("rewriter::gather", mutates_args=())
def gather(
    x: Tensor, axis: int, order: Sequence[int], lengths: Sequence[int], ranks: int, number: int, after: Tensor | None
) -> Tensor:
    """The whole, on every rank."""
    return joined(_link().exchange(number, x.contiguous(), ranks, to_each=False), axis, lengths, order)


@gather.register_fake
def _(x: Tensor, axis: int, order: Sequence[int], lengths: Sequence[int], *rest: Any) -> Tensor:
    return _resized(x, {axis: sum(lengths)}, order)


def _by_token(x: Tensor, heads_first: bool) -> Tensor:
    """Between `[batch, tokens, heads, size]` and an attention's own layout, either way."""
    return x.transpose(1, 2) if heads_first else x


@torch.library.custom_op("rewriter::to_heads", mutates_args=())
def to_heads(
    x: Tensor, heads_first: bool, lengths: Sequence[int], ranks: int, number: int, after: Tensor | None
) -> Tensor:
    """From this rank's tokens of all heads to all tokens of this rank's heads."""
    for_each = _by_token(x, heads_first).unflatten(2, (ranks, -1)).movedim(2, 0)
    received = _link().exchange(number, for_each.contiguous(), ranks, to_each=True)
    return _by_token(joined(received, 1, lengths), heads_first)


@to_heads.register_fake
def _(x: Tensor, heads_first: bool, lengths: Sequence[int], ranks: int, *rest: Any) -> Tensor:
    x = _by_token(x, heads_first)
    return _by_token(_resized(x, {1: sum(lengths), 2: x.size(2) // ranks}), heads_first)


@torch.library.custom_op("rewriter::to_tokens", mutates_args=())
def to_tokens(
    x: Tensor, heads_first: bool, lengths: Sequence[int], ranks: int, number: int, after: Tensor | None
) -> Tensor:
    """The reverse of `to_heads`."""
    x = _by_token(x, heads_first)
    if list(lengths) != [ranks * rows_of(lengths, ranks)]:
        x = _selected(x, 1, _indices(tuple(lengths), ranks, x.device)[0].flatten())
    x = _link().exchange(number, x.unflatten(1, (ranks, -1)).movedim(1, 0).contiguous(), ranks, to_each=True)
    return _by_token(x.movedim(0, 2).flatten(2, 3).contiguous(), heads_first)


@to_tokens.register_fake
def _(x: Tensor, heads_first: bool, lengths: Sequence[int], ranks: int, *rest: Any) -> Tensor:
    x = _by_token(x, heads_first)
    return _by_token(_resized(x, {1: rows_of(lengths, ranks), 2: x.size(2) * ranks}), heads_first)


SHARD, GATHER, TO_HEADS, TO_TOKENS = (
    getattr(torch.ops.rewriter, name).default for name in ("shard", "gather", "to_heads", "to_tokens")
)


def is_collective(node: Any) -> bool:
    return isinstance(node, Node) and node.target in (GATHER, TO_HEADS, TO_TOKENS)
