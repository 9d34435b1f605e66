"""Moves the first shards and the last gathers out of a split graph, so that one block can hand shards to the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from rewriter._torch import pytree
from rewriter._torch.tensors import Sizes, symbolically
from rewriter.ir.edit import erase_unused
from rewriter.ir.nodes import arguments, is_tensor, source_of, value
from rewriter.ops.collectives import GATHER, SHARD, TO_TOKENS, is_collective, joined, part_of, shard
from rewriter.ops.links import current_link, on_each_rank


class Layout(NamedTuple):
    """How one tensor is split."""

    axis: int
    lengths: tuple[int, ...]


class Step(NamedTuple):
    """One collective."""

    number: int
    to_each: bool
    bytes: int  # of what a rank hands to it

    def sent(self, ranks: int) -> int:
        """The bytes that one rank sends to the others."""
        return self.bytes * (ranks - 1) // (ranks if self.to_each else 1)


class Schedule(NamedTuple):
    """Ranks that have the same one can run a graph together, whichever kernels they have."""

    inputs: tuple[Layout, ...]
    steps: tuple[Step, ...]
    results: tuple[Layout, ...]


@dataclass
class Boundary:
    ranks: int
    kept: Sequence[int]  # the captured inputs that the graph still takes
    sharded: Sequence[int]  # those whose shards it takes after them
    results: Sequence[tuple[Sequence[int], Sequence[int]]]  # each one's positions, and the order of its axes in memory
    sizes: Sizes  # gives the Schedule

    def inputs(self, captured: Sequence[Any], part: Callable[[Any, Layout], Tensor]) -> list[Any]:
        layouts = zip(self.sharded, self.sizes(captured).inputs, strict=True)
        return [*(captured[i] for i in self.kept), *(part(captured[i], layout) for i, layout in layouts)]

    def fake_inputs(self, fakes: Sequence[Any]) -> list[Any]:
        with symbolically(*fakes):
            return self.inputs(fakes, lambda x, layout: shard(x, *layout, self.ranks))

    def outputs(
        self, own: Sequence[Any], schedule: Schedule, whole: Callable[[int, Layout, Sequence[int]], Any]
    ) -> Any:
        """`whole` gives what stands for the shard at one position of `own`."""
        outputs = list(own)
        for (positions, order), layout in zip(self.results, schedule.results, strict=True):
            result = whole(positions[0], layout, order)
            for position in positions:
                outputs[position] = result
        return tuple(outputs)

    def emulate(self, run: Callable[..., Any], captured: Sequence[Any]) -> Any:
        """The whole results, with this process as each rank in turn."""

        def part(x: Tensor, layout: Layout) -> Tensor:
            return part_of(x, *layout, self.ranks, getattr(current_link.get(), "rank", 0))

        def whole(position: int, layout: Layout, order: Sequence[int]) -> Tensor:
            return joined(torch.stack([own[position] for own in each]), *layout, order)

        each = on_each_rank(lambda: run(*self.inputs(captured, part)), self.ranks)
        return self.outputs(each[0], self.sizes(captured), whole)


def results_of(module: GraphModule) -> list[Any]:
    return pytree.tree_leaves(module.graph.output_node().args)


def last_gathers(module: GraphModule) -> list[Node]:
    output = module.graph.output_node()
    return [x for x in output.all_input_nodes if x.target == GATHER and list(x.users) == [output]]


def first_shards(module: GraphModule) -> list[Node]:
    return [x for x in module.graph.nodes if x.target == SHARD and source_of(x).op == "placeholder"]


def steps_of(module: GraphModule) -> dict[Node, Step]:
    """The collectives that stay in the graph."""
    last, steps = last_gathers(module), {}
    for node in (x for x in module.graph.nodes if is_collective(x) and x not in last):
        sent = value(node if node.target == TO_TOKENS else source_of(node))
        steps[node] = Step(arguments(node)["number"], node.target != GATHER, sent.numel() * sent.element_size())
    return steps


def split_boundary(module: GraphModule) -> Boundary | None:
    graph, shards, gathers, steps = module.graph, first_shards(module), last_gathers(module), steps_of(module)
    if not (marked := [x for x in graph.nodes if x.target == SHARD or is_collective(x)]):
        return None
    inputs, outputs = graph.find_nodes(op="placeholder"), results_of(module)
    schedule = Schedule(tuple(map(_layout, shards)), tuple(steps.values()), tuple(map(_layout, gathers)))
    results = [([i for i, x in enumerate(outputs) if x is node], list(arguments(node)["order"])) for node in gathers]
    ranks, sharded = arguments(marked[0])["ranks"], [inputs.index(source_of(node)) for node in shards]
    for index, node in enumerate(shards):
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            (given := graph.placeholder(f"shard_{index}")).meta.update(val=value(node), is_weight=False)
        node.replace_all_uses_with(given)
    for node in gathers:
        node.replace_all_uses_with(source_of(node))
    erase_unused([*shards, *gathers])
    sizes, dropped = Sizes(value(inputs), schedule), [x for x in inputs if is_tensor(x) and not x.users]
    kept = [i for i, node in enumerate(inputs) if node not in dropped]
    for node in dropped:
        graph.erase_node(node)
    module.recompile()
    return Boundary(ranks, kept, sharded, results, sizes)


def _layout(node: Node) -> Layout:
    given = arguments(node)
    return Layout(given["axis"], tuple(value(given["lengths"])))
