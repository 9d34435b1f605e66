"""Turns arithmetic on slices of a tensor's tokens that are joined again into arithmetic on the whole tensor.

Edit models modulate or gate each slice by a row of its own. `cat([x[:, :n] * a, x[:, n:] * b], 1)` becomes
`x * where(token < n, a, b)`, which is how the rules know it.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rewriter.extend import (
    Refusal,
    Unit,
    arguments,
    aten,
    is_tensor,
    replace,
    require,
    same_shape,
    same_size,
    same_strides,
    source_of,
    value,
)
from rewriter.ir.legality import require_legal

from .metadata_uses import metadata_uses

_ARITHMETIC = (aten.add.Tensor, aten.mul.Tensor, aten.addcmul.default)
_SLICES = (aten.slice.Tensor, aten.narrow.default, aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default)
Build = Callable[[dict[Node, Any]], Any]


class _Concatenation:
    """Walks the expressions of all the parts of one `cat` together."""

    def __init__(self, cat: Node) -> None:
        self.parts: list[Node] = list(arguments(cat)["tensors"])
        self.whole = value(cat)
        self.axis = arguments(cat)["dim"] % self.whole.dim() - self.whole.dim()  # from the end, as broadcasting counts
        self.covered: list[Node] = [cat]
        self.operands: dict[Node, None] = {}
        self.slices: Sequence[Node] = ()
        self.has_rows = False

    def joined(self, terms: Sequence[Any]) -> Build:
        first = terms[0]
        if not any(isinstance(term, Node) for term in terms):
            require(all(type(term) is type(first) and term == first for term in terms), "the constants differ")
            return lambda given: first
        require(all(is_tensor(term) and value(term).dtype == value(first).dtype for term in terms), "the dtypes differ")
        if whole := self._sliced(terms):
            self.slices, self.operands[whole] = terms, None
            self.covered += terms
            return lambda given: given[whole]
        are_rows = all(self._is_a_row(term, first) for term in terms)
        are_alike = all((x.target, x.kwargs, len(x.args)) == (first.target, {}, len(first.args)) for x in terms)
        is_an_offset = are_alike and first.target == aten.add.Tensor and not all(map(is_tensor, first.args))
        if are_rows and not is_an_offset:
            self.operands |= dict.fromkeys(terms)
            self.has_rows |= len(set(terms)) > 1
            return lambda given: self._chosen([given[term] for term in terms], given)
        require(are_alike and first.target in _ARITHMETIC, "the parts are made in different ways")
        self.covered += terms
        args = [self.joined(column) for column in zip(*(term.args for term in terms), strict=True)]
        return lambda given: first.target(*(arg(given) for arg in args))

    def _is_a_row(self, term: Node, first: Node) -> bool:
        x = value(term)
        return (
            x.dim() > 0
            and same_shape(x.shape, value(first).shape)
            and (x.dim() < -self.axis or same_size(x.size(self.axis), 1))
        )

    def _sliced(self, terms: Sequence[Node]) -> Node | None:
        """The tensor that `terms` slice up completely and in order, if there is one."""
        whole, *others = {_sliced_from(term) for term in terms}
        if others or whole is None or not same_shape(value(whole).shape, self.whole.shape):
            return None
        start, x = 0, value(whole)
        for piece, part in zip(value(list(terms)), value(list(self.parts)), strict=True):
            is_next = same_size(piece.storage_offset(), x.storage_offset() + start * x.stride(self.axis))
            if not (is_next and same_shape(piece.shape, part.shape) and same_strides(piece, x)):
                return None
            start += piece.size(self.axis)
        return whole

    def _chosen(self, rows: Sequence[Tensor], given: dict[Node, Any]) -> Tensor:
        result = rows[-1]
        for is_before, row in zip(reversed(given[self.covered[0]]), reversed(rows[:-1]), strict=True):
            result = result if row is result else torch.where(is_before, row, result)
        return result

    def on_the_whole(self, build: Build, operands: Sequence[Tensor], cuts: Sequence[Any]) -> Tensor:
        """The replacement. It slices token numbers for the lengths, since asking the slices would keep them alive."""
        given: dict[Node, Any] = dict(zip(self.operands, operands, strict=True))
        whole = given[_sliced_from(self.slices[0])]
        shape = [-1 if axis == self.axis else 1 for axis in range(-whole.dim(), 0)]
        tokens, lengths = torch.arange(whole.size(self.axis), device=whole.device).view(shape), []
        for node, where in zip(self.slices[:-1], cuts, strict=False):
            piece = _slicer(node).target(tokens, *where)  # type: ignore[operator]
            lengths.append((piece if node is _slicer(node) else piece[node.args[1]]).size(self.axis))
        return build({**given, self.covered[0]: [tokens < end for end in accumulate(lengths)]})


def _slicer(node: Node) -> Node:
    return source_of(node) if node.target is operator.getitem else node


def _sliced_from(node: Node) -> Any:
    cut = _slicer(node)
    return cut.args[0] if cut.target in _SLICES and not cut.kwargs else None


def join_slices(unit: Unit) -> None:
    for cat in unit.graph.find_nodes(op="call_function", target=aten.cat.default):
        if len(cat.args[0]) > 1 and all(part.target in _ARITHMETIC for part in cat.args[0]):
            with suppress(Refusal):
                concatenation = _Concatenation(cat)
                require(concatenation.axis < -1 and concatenation.whole.is_floating_point(), "it joins no tokens")
                build = concatenation.joined(concatenation.parts)
                require(bool(concatenation.slices) and concatenation.has_rows, "no slice has a row of its own")
                require_legal(cat, concatenation.covered)
                cuts = [_slicer(node).args[1:] for node in concatenation.slices]
                replace(cat, partial(concatenation.on_the_whole, build), list(concatenation.operands), cuts)
                metadata_uses(unit)
