"""Edit models slice their tokens apart, modulate or gate each slice, and join them. That is one product on the whole.

`cat([x[:, :n] * a, x[:, n:] * b], 1)` becomes `x * where(token < n, a, b)`, which is how the rules know it.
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
    Pass,
    Refusal,
    Stage,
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
from rewriter.ir.legality import guard

from .metadata_uses import metadata_uses

_ARITHMETIC = (aten.add.Tensor, aten.mul.Tensor, aten.addcmul.default)
_CUTS = (aten.slice.Tensor, aten.narrow.default, aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default)
Build = Callable[[dict[Node, Any]], Any]


class _Joining:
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
        """The tensor that these are the slices of, all of them and in order."""
        whole, *others = {_cut_from(term) for term in terms}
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

    def made_by(self, build: Build, operands: Sequence[Tensor], cuts: Sequence[Any]) -> Tensor:
        """Token numbers are cut as the tensor was. Asking its own slices for their lengths would keep them in use."""
        given: dict[Node, Any] = dict(zip(self.operands, operands, strict=True))
        whole = given[_cut_from(self.slices[0])]
        shape = [-1 if axis == self.axis else 1 for axis in range(-whole.dim(), 0)]
        tokens, lengths = torch.arange(whole.size(self.axis), device=whole.device).view(shape), []
        for node, where in zip(self.slices[:-1], cuts, strict=False):
            piece = _cut(node).target(tokens, *where)  # type: ignore[operator]
            lengths.append((piece if node is _cut(node) else piece[node.args[1]]).size(self.axis))
        return build({**given, self.covered[0]: [tokens < end for end in accumulate(lengths)]})


def _cut(node: Node) -> Node:
    return source_of(node) if node.target is operator.getitem else node


def _cut_from(node: Node) -> Any:
    cut = _cut(node)
    return cut.args[0] if cut.target in _CUTS and not cut.kwargs else None


def _join_slices(unit: Unit) -> None:
    for cat in unit.graph.find_nodes(op="call_function", target=aten.cat.default):
        if len(cat.args[0]) > 1 and all(part.target in _ARITHMETIC for part in cat.args[0]):
            with suppress(Refusal):
                joining = _Joining(cat)
                require(joining.axis < -1 and joining.whole.is_floating_point(), "it joins no tokens")
                build = joining.joined(joining.parts)
                require(bool(joining.slices) and joining.has_rows, "no slice has a row of its own")
                guard(cat, joining.covered)
                cuts = [_cut(node).args[1:] for node in joining.slices]
                replace(cat, partial(joining.made_by, build), list(joining.operands), cuts)
                metadata_uses.run(unit)


join_slices = Pass("join_slices", Stage.NORMALIZE, _join_slices)
