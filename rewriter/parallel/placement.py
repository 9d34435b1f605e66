"""Decides which values of a graph are split, along which axis, and where the streams on that axis end."""

import operator
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from rewriter import ops
from rewriter._torch import pytree
from rewriter._torch.tensors import size_hint
from rewriter.ir.aliasing import storages, writes, written_by
from rewriter.ir.nodes import aten, axis_order, is_reshape, is_tensor, same_size, value
from rewriter.parallel.axes import Window, can_be_split, kind_read, like, operands, query_axis, sources, windows

_MOST_STREAMS = 6  # on one axis. A shift by one token would cut it everywhere.
_HEAVY = (ops.attention.target, ops.gelu_mlp.target, aten.linear.default, aten.matmul.default)
Cuts = tuple[Any, ...]  # the offsets at which streams begin, and the end


class Placement:
    """It follows the axis of each attention's queries back and forth, as far as operators leave tokens apart."""

    def __init__(self, graph: Graph) -> None:
        self.axes: dict[Node, int] = {}  # of each value that has tokens, whether or not it is split
        self.split: set[Node] = set()  # those that each rank computes, or is given, for its own rows
        self._written = storages([written_by(node) for node in writes(graph)])
        for node in graph.find_nodes(op="call_function", target=ops.attention.target):
            self._follow(node, query_axis(node))
        self.mixers = list(dict.fromkeys(self._mixers(graph)))
        self._keep_light_work_whole(graph)
        self._leaders = {node: node for node in self.split}  # values that have to be split alike share one
        for node in sorted(self.split):
            for operand, axis in [] if self.windows(node) else self._taken(node, self.axes[node]):
                if self.is_split(operand, axis):
                    self._leaders[self._leader(operand)] = self._leader(node)
        self._cuts: dict[Node, Cuts] = {x: (0, like(x).size(self.axes[x])) for x in map(self._leader, self.split)}
        self._cut_streams()

    def is_split(self, node: Node, axis: int) -> bool:
        return node in self.split and self.axes[node] == axis

    def is_written_to(self, node: Node) -> bool:
        """Such a value stays whole, so that every write reaches all of its views."""
        return bool(self._written and self._written & storages(node))

    def cuts(self, node: Node) -> Cuts:
        return self._cuts[self._leader(node)]

    def windows(self, node: Node) -> list[Window]:
        return windows(node, self.axes[node])

    def _taken(self, node: Node, axis: int) -> list[tuple[Node, int]]:
        """The operands whose tokens come through. A mask's are not followed, since an attention may want all of it."""
        if found := windows(node, axis):
            return [(x.inner if x.outer is node else x.outer, axis) for x in found]
        wanted = {name: x for name, x in (sources(node, axis) or {}).items() if not _is_a_mask(node, name)}
        return [(arg, x) for name, x in wanted.items() for arg in pytree.tree_leaves(operands(node)[name]) if arg]

    def _follow(self, start: Node, start_axis: int) -> None:
        pending = deque([(start, start_axis)])
        while pending:
            node, axis = pending.popleft()
            if node in self.axes or not can_be_split(node, axis):
                continue
            self.axes[node] = axis
            if _acts_alone(node, axis) and not self.is_written_to(node):
                self.split.add(node)
                pending += self._taken(node, axis)
            for user in (x for x in _readers(node) if x not in self.axes and _has_tensors(x)):
                options = (x for x in range(like(user).dim()) if can_be_split(user, x))
                pending += ((user, x) for x in options if (node, axis) in self._taken(user, x))

    def _mixers(self, graph: Graph) -> Iterator[Node]:
        """Each is the operator that does the mixing, and not the reshape that prepares it."""

        def takes_a_shard(user: Node, node: Node) -> bool:
            if user in self.split:
                return user.target == ops.attention.target or (node, self.axes[node]) in self._taken(
                    user, self.axes[user]
                )
            return not is_tensor(user) and all(takes_a_shard(item, node) for item in user.users)

        for node in (x for x in graph.nodes if x in self.axes):
            for user in filter(_has_tensors, node.users):
                if not takes_a_shard(user, node) and operands(user).get(kind_read(user)) is not node:
                    yield _first_that_computes(user)

    def _keep_light_work_whole(self, graph: Graph) -> None:
        """A mask or a table that nothing takes in shards is cheaper to compute than to gather."""
        heavy: set[Node] = set()
        for node in (x for x in graph.nodes if x in self.split):
            if node.target in _HEAVY or heavy.intersection(node.all_input_nodes):
                heavy.add(node)
        wanted = set[tuple[Node, int]]()
        for node in (x for x in reversed(graph.nodes) if x in self.split):
            if node in heavy or (node, self.axes[node]) in wanted:
                wanted.update(self._taken(node, self.axes[node]))
            else:
                self.split.remove(node)
        for item in graph.find_nodes(op="call_function", target=operator.getitem):  # a list cannot be gathered
            items: Any = item.args[0]
            if items in self.split:
                self.split.add(item)
                self.axes[item] = self.axes[items]
            elif item in self.split and not self.windows(item):
                self.split.remove(item)

    def _leader(self, node: Node) -> Node:
        while self._leaders[node] is not node:
            node = self._leaders[node]
        return node

    def _cut_streams(self) -> None:
        """A join or a slice moves no token if it falls between streams. If it cannot, it gets whole tensors."""
        accepted: list[tuple[int, Window]] = []
        for node in sorted(self.split):
            found = [(self.axes[node], x) for x in self.windows(node)]
            if found and (cuts := self._settled([*accepted, *found])):
                accepted, self._cuts = [*accepted, *found], cuts
            elif found:
                self.split.remove(node)
                self.mixers.append(node)

    def _settled(self, found: Sequence[tuple[int, Window]]) -> dict[Node, Cuts] | None:
        cuts, before = dict(self._cuts), -1
        while before < (before := sum(map(len, cuts.values()))):
            for axis, (outer, inner, offset) in found:
                size = like(inner).size(axis)
                outside, inside = (self._leader(x) if self.is_split(x, axis) else None for x in (outer, inner))
                if outside:
                    cuts[outside] = _with(cuts[outside], [offset + x for x in (cuts[inside] if inside else (0, size))])
                if outside and inside:
                    cuts[inside] = _with(cuts[inside], [x - offset for x in within(cuts[outside], offset, size)])
            if max(map(len, cuts.values())) > _MOST_STREAMS + 1:
                return None
        return cuts


def _with(cuts: Cuts, more: Sequence[Any]) -> Cuts:
    """Comparing symbolic offsets adds guards, so their order holds whenever the graph runs."""
    for cut in more:
        index = bisect_left(cuts, cut)
        if not same_size(cuts[index], cut):
            cuts = (*cuts[:index], cut, *cuts[index:])
    return cuts


def within(cuts: Cuts, offset: Any, size: Any) -> Cuts:
    """Those of a window, whose ends are among them."""
    hints = list(map(size_hint, cuts))
    return cuts[hints.index(size_hint(offset)) : hints.index(size_hint(offset + size)) + 1]


def lengths_of(cuts: Cuts) -> list[Any]:
    return [end - start for start, end in pairwise(cuts)]


def _acts_alone(node: Node, axis: int) -> bool:
    return node.op == "placeholder" or bool(windows(node, axis)) or sources(node, axis) is not None


def _is_a_mask(node: Node, name: str) -> bool:
    return name == "mask" and node.target == ops.attention.target


def _has_tensors(node: Node) -> bool:
    values = pytree.tree_leaves(value(node))
    return node.op == "call_function" and bool(values) and isinstance(values[0], Tensor)


def _readers(node: Node) -> list[Node]:
    """Its users. Where one cuts it into parts, those come too."""
    items = (x for user in node.users for x in user.users if x.target is operator.getitem)
    return [*node.users, *items]


def _first_that_computes(node: Node) -> Node:
    following = next(filter(_has_tensors, node.users), None)
    return _first_that_computes(following) if following and (is_reshape(node) or axis_order(node)) else node
