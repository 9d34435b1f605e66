"""The pass that splits a block's tokens among ranks. Run by all of them, the graph computes what it did before."""

import operator
from collections.abc import Sequence
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Node, map_arg

from rewriter import ops
from rewriter._torch import OpOverload, pytree
from rewriter._torch.tensors import evaluate, formula, is_ordinary, size_hint, size_symbols
from rewriter.errors import summary
from rewriter.interrupts import raise_interrupt
from rewriter.ir.aliasing import is_opaque, is_pure, storages
from rewriter.ir.boundary import first_shards, last_gathers, results_of, steps_of
from rewriter.ir.edit import IN_AUTOCAST, copy_of, emit, erase_unused, infer
from rewriter.ir.effects import effects_of
from rewriter.ir.nodes import arguments, aten, is_tensor, operator_name, same_shape, same_size, source_of, value
from rewriter.ir.passes import Pass, Stage
from rewriter.ir.refusal import Refusal, require
from rewriter.ir.unit import Unit
from rewriter.ops.collectives import GATHER, SHARD, TO_HEADS, TO_TOKENS, rows_of
from rewriter.parallel.axes import kind_read, like, operands, order_of, query_axis, sources
from rewriter.parallel.placement import Cuts, Placement, lengths_of, within
from rewriter.parallel.written_slices import join_written_slices
from rewriter.plan.fallback import Fallback, Kind
from rewriter.plan.graph import ALL_GATHER, ALL_TO_ALL, Collective, Mixer, Split

NAME = "split_tokens"
_PLACE = ("stack_trace", "nn_module_stack")
_QKV = ("query", "key", "value")
_FOR_ATTENTION = "attention exchanges tokens for heads"
_NO_ATTENTION = Fallback(Kind.NO_TOKENS, "every rank runs all of it, because no attention shows where its tokens are")
_KEYS = "attention needs all keys and values"


def among(ranks: int) -> Pass:
    about = f"Splits a block's tokens among {ranks} ranks, with collectives around attention."
    return Pass(NAME, Stage.FUSE, partial(_split, ranks), about)


def runs_whole(reason: str) -> Fallback:
    return Fallback(Kind.WHOLE, f"every rank runs all of its tokens, because {reason}")


def _split(ranks: int, unit: Unit) -> None:
    if not unit.is_block:
        return
    if not (unit.is_a_piece or unit.graph.find_nodes(op="call_function", target=ops.attention.target)):
        unit.plan.fallbacks.append(_NO_ATTENTION)
        return
    untouched = copy_of(unit.module)
    try:
        _require_splittable(unit)
        join_written_slices(unit.graph)
        unit.plan.split = _Splitter(unit, ranks).run()
    except Exception as error:
        raise_interrupt(error)
        unit.module = untouched
        reason = error.reason if isinstance(error, Refusal) else f"splitting them failed: {summary(error)}"
        place = unit.place(error.node) if isinstance(error, Refusal) and error.node else None
        unit.plan.fallbacks.append(runs_whole(f"{reason}{f' at {place.source}' if place else ''}"))


def _require_splittable(unit: Unit) -> None:
    graph, effects = unit.graph, effects_of(unit.module)
    require(not unit.is_a_piece, "a graph break cuts it")
    require(not effects.unrepeatable, effects.unrepeatable)
    require(not effects.may_draw, "it may draw random numbers")
    require(not effects.written, "it writes to one of its inputs")
    for node in graph.nodes:
        require(not node.meta.get(IN_AUTOCAST), "it opens an autocast block", node)
        require(not is_opaque(node), f"the effects of {operator_name(node)} are unknown", node)


class _Splitter:
    """Goes through the graph once. Each node gets its operands whole or in shards, as its placement asks."""

    def __init__(self, unit: Unit, ranks: int) -> None:
        self._unit, self._graph, self._ranks = unit, unit.graph, ranks
        self._placement = Placement(unit.graph)
        self._nodes = [x for x in unit.graph.nodes if x.op != "placeholder"]
        self._fakes = {node: value(node) for node in unit.graph.nodes}  # as they are while whole
        self._windows = {node: self._placement.windows(node) for node in self._placement.split}
        self._sources = {x: sources(x, self._placement.axes[x]) or {} for x in self._placement.split}
        self._written = set(filter(self._placement.is_written_to, unit.graph.nodes))
        self._locals: dict[Node, Node] = {}  # what has each split value's rows
        self._made: dict[Any, Node] = {}
        self._reasons: dict[Node, str] = {}  # of the collectives, in order

    def run(self) -> Split:
        placement, unit = self._placement, self._unit
        require(placement.split, "its attention has one query, or as many as the data say")
        self._require_results_apart()
        mixers = [Mixer(operator_name(node), unit.place(node)) for node in sorted(set(placement.mixers))]
        with self._graph.inserting_before(self._nodes[0]):
            self._start = self._graph.call_function(operator.add, (0, 0))  # sizes go before it
            self._start.meta["val"] = 0
            for node in (x for x in self._graph.find_nodes(op="placeholder") if x in placement.split):
                self._locals[node] = self._shard_of_whole(node, placement.axes[node], placement.cuts(node), node)
        for node in self._nodes:
            with self._graph.inserting_before(node):
                self._visit(node)
        erase_unused(self._graph.nodes)
        module, outputs = unit.module, results_of(unit.module)
        shards, gathers = first_shards(module), last_gathers(module)
        require(not storages(list(map(source_of, gathers))) & storages(shards), "it returns a view of an input")
        collectives = []
        for node, step in steps_of(module).items():
            op = ALL_TO_ALL if step.to_each else ALL_GATHER
            sent = step._replace(bytes=size_hint(step.bytes)).sent(self._ranks)
            collectives.append(Collective(op, unit.place(node), self._reasons[node], sent))
        inputs = [i for i, x in enumerate(self._graph.find_nodes(op="placeholder")) if set(x.users) <= set(shards)]
        results = {i: arguments(node)["axis"] for node in gathers for i, x in enumerate(outputs) if x is node}
        given = pytree.tree_leaves([(node.args, node.kwargs) for node in self._graph.nodes])
        return Split(collectives, mixers, inputs, results, [x for x in given if type(x) is float])

    def _require_results_apart(self) -> None:
        """Each result is gathered into memory of its own, so a write to one would not show in another."""

        def are_apart(a: Node, b: Node) -> bool:
            if not (self._windows.get(a) and self._windows.get(b)):
                return False
            (first, *_), (second, *_) = sorted(
                (self._windows[a], self._windows[b]), key=lambda x: size_hint(x[0].offset)
            )
            end = first.offset + like(first.inner).size(self._placement.axes[a])
            return first.outer is second.outer and bool(end <= second.offset)

        for a, b in combinations(self._graph.output_node().all_input_nodes, 2):
            if storages(a) & storages(b) and {a, b} & self._placement.split:
                require(are_apart(a, b), "two of its results share memory")

    def _visit(self, node: Node) -> None:
        if node.target in (aten.sym_size.int, aten.sym_numel.default) and source_of(node) in self._placement.axes:
            node.replace_all_uses_with(self._size(value(node)))
        elif node not in self._placement.split:
            self._give_wholes(node)
        elif self._windows[node]:
            self._window(node)
        elif node.target == ops.attention.target and self._placement.axes[node] == query_axis(node):
            self._attention(node)
        else:
            self._give(node, self._sources[node])
            self._resize(node)
            self._settle(node, node)

    def _give_wholes(self, node: Node) -> None:
        if not any(x in self._placement.axes for x in node.all_input_nodes):
            return
        if _is_a_list(node) and is_pure(node) and all(map(self._windows.get, node.users)):
            return  # each of its parts is sliced from the shard instead
        if isinstance(node.target, OpOverload):
            self._give(node, {})
        else:
            node.args, node.kwargs = map_arg((node.args, node.kwargs), partial(self._whole, reader=node))

    def _give(self, node: Node, wanted: dict[str, int]) -> None:
        def converted(name: str, arg: Node) -> Node:
            if name in wanted:
                return self._shard(arg, wanted[name], self._placement.cuts(node), node)
            return self._locals.get(arg, arg) if name == kind_read(node) else self._whole(arg, node)

        _update(node, {name: map_arg(arg, partial(converted, name)) for name, arg in operands(node).items()})

    def _resize(self, node: Node) -> None:
        """Where its arguments spell the whole size out."""
        axis, given = self._placement.axes[node], operands(node)
        name = next((x for x in ("size", "shape", "sizes") if isinstance(given.get(x), list | tuple)), None)
        if name and node.target == aten.unflatten.int:
            axis -= given["dim"] % value(source_of(node)).dim()
        if name and 0 <= axis < len(given[name]):
            _update(
                node, {name: [*given[name][:axis], self._rows(self._placement.cuts(node)), *given[name][axis + 1 :]]}
            )

    def _window(self, node: Node) -> None:
        placement, axis, found = self._placement, self._placement.axes[node], self._windows[node]
        outer = found[0].outer
        if outer is node:
            spans = [(x.inner, within(placement.cuts(node), x.offset, self._length(x.inner, axis))) for x in found]
            _update(node, {"tensors": [self._shard(part, axis, cuts, node) for part, cuts in spans if len(cuts) > 1]})
            self._settle(node, node)
        elif placement.is_split(outer, axis):
            before = self._rows(within(placement.cuts(outer), 0, found[0].offset))
            end = self._rows(within(placement.cuts(outer), 0, found[0].offset + self._length(node, axis)))
            self._settle(node, self._call(node, aten.slice.Tensor, self._locals[outer], axis, before, end))
        else:  # of a whole tensor, so the rest of that need not be looked at
            start, length = map(self._size, (found[0].offset, self._length(node, axis)))
            part = self._call(node, aten.narrow.default, self._whole(outer, node), axis, start, length)
            self._settle(node, self._shard_of_whole(part, axis, placement.cuts(node), node))

    def _attention(self, node: Node) -> None:
        given, axis, cuts = arguments(node), query_axis(node), self._placement.cuts(node)
        if self._can_exchange(node):
            exchange = partial(self._collective, node, _FOR_ATTENTION)
            rest = given["heads_first"], self._lengths(cuts)
            mask = given["mask"] and self._whole(given["mask"], node)
            _update(node, {"mask": mask} | {x: exchange(TO_HEADS, self._locals[given[x]], *rest) for x in _QKV})
            infer(node)
            with self._graph.inserting_before(node.next):
                self._settle(node, exchange(TO_TOKENS, node, *rest))
            return
        self._give(node, self._sources[node])
        if given["causal"]:  # a rank's queries are not the first ones
            require(given["mask"] is None, "its attention has a mask and is causal too", node)
            sizes = [self._size(self._length(given[name], axis)) for name in _QKV[:2]]
            queries, keys = emit(node, partial(_positions, like(node).device), *sizes)[0]
            own = self._shard_of_whole(queries, 0, cuts, node)
            _update(node, {"mask": emit(node, torch.ge, own, keys)[0], "causal": False})
        self._settle(node, node)

    def _can_exchange(self, node: Node) -> bool:
        """Gathering the keys and values suits every attention, but moves more with each further rank."""
        given, placement = arguments(node), self._placement
        if like(node).dim() != 4 or not all(self._has(given[x], query_axis(node), placement.cuts(node)) for x in _QKV):
            return False
        mask = self._fakes[given["mask"]] if given["mask"] else None
        if mask is not None and mask.dim() > 2 and not same_size(mask.size(-3), 1):
            return False
        return all(self._length(given[x], 1 if given["heads_first"] else 2) % self._ranks == 0 for x in _QKV)

    def _settle(self, node: Node, local: Node) -> None:
        if local is node:
            infer(node)
        axis, rows = self._placement.axes[node], rows_of(lengths_of(self._placement.cuts(node)), self._ranks)
        for old, new in zip(*map(pytree.tree_leaves, (self._fakes[node], value(local))), strict=True):
            is_right = old.dtype == new.dtype and same_shape(
                [*old.shape[:axis], rows, *old.shape[axis + 1 :]], new.shape
            )
            require(is_right, f"{operator_name(node)} gives another shape for a part of them", node)
        self._locals[node] = local

    def _has(self, node: Node, axis: int, cuts: Cuts) -> bool:
        return self._placement.is_split(node, axis) and same_shape(*map(lengths_of, (self._placement.cuts(node), cuts)))

    def _shard(self, node: Node, axis: int, cuts: Cuts, reader: Node) -> Node:
        if self._has(node, axis, cuts):
            return self._locals[node]
        key = SHARD, node, axis, *map(formula, lengths_of(cuts))
        if key not in self._made or node in self._written:
            self._made[key] = self._shard_of_whole(self._whole(node, reader), axis, cuts, reader)
        return self._made[key]

    def _shard_of_whole(self, node: Node, axis: int, cuts: Cuts, reader: Node) -> Node:
        require(is_ordinary(value(node)), "they are in a tensor of a class of its own")
        return self._call(reader, SHARD, node, axis, self._lengths(cuts), self._ranks)

    def _whole(self, node: Node, reader: Node) -> Node:
        if node not in self._placement.split or node.op == "placeholder":
            return node
        key = GATHER, node, reader in self._written and reader  # its result may be a view of what it is given
        if key not in self._made:
            reason = _KEYS if reader.target == ops.attention.target else f"{operator_name(reader)} gets whole tensors"
            form = self._placement.axes[node], order_of(self._fakes[node]), self._lengths(self._placement.cuts(node))
            self._made[key] = self._collective(reader, reason, GATHER, self._locals[node], *form)
        return self._made[key]

    def _collective(self, reader: Node, reason: str, target: Any, x: Node, *args: Any) -> Node:
        after = None if reader.op == "output" else next(reversed(self._reasons), None)
        node = self._call(reader, target, x, *args, self._ranks, len(self._reasons), after)
        self._reasons[node] = reason
        return node

    def _call(self, like: Node, target: Any, *args: Any) -> Node:
        node = self._graph.call_function(target, args)
        node.meta.update({key: like.meta[key] for key in _PLACE if key in like.meta})
        infer(node)
        return node

    def _length(self, node: Node, axis: int) -> Any:
        return self._fakes[node].size(axis)

    def _lengths(self, cuts: Cuts) -> list[Any]:
        return list(map(self._size, lengths_of(cuts)))

    def _rows(self, cuts: Cuts) -> Any:
        return self._size(rows_of(lengths_of(cuts), self._ranks))

    def _size(self, size: Any) -> Any:
        """It is worked out from the sizes among the inputs, and so needs no whole tensor."""
        if not isinstance(size, SymInt) or not size_symbols(size):
            return int(size)
        if (key := (SymInt, formula(size))) not in self._made:
            given = {formula(value(x)): x for x in self._graph.find_nodes(op="placeholder") if not is_tensor(x)}
            require(set(size_symbols(size)) <= given.keys(), "one of its sizes does not follow from its inputs")
            symbols = {name: given[name] for name in size_symbols(size)}
            self._made[key] = emit(self._start, partial(evaluate, size), symbols)[0]
        return self._made[key]


def _is_a_list(node: Node) -> bool:
    return isinstance(value(node), list | tuple)


def _update(node: Node, changes: dict[str, Any]) -> None:
    given = {**operands(node), **changes}
    if node.target is operator.getitem:
        node.update_arg(0, given["items"])
        return
    node.args, node.kwargs = tuple(list(given.values())[: len(node.args)]), {x: given[x] for x in node.kwargs}


def _positions(device: torch.device, queries: int, keys: int) -> Sequence[Tensor]:
    return torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)
