"""One call of one block on several ranks: the vote on it, and the run of its split graph."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from rewriter.ir.boundary import Layout, Schedule
from rewriter.numerics.bisection import Culprit, Faults, Faulty
from rewriter.numerics.check import Compiled
from rewriter.ops.collectives import part_of
from rewriter.ops.links import Link
from rewriter.parallel.lazy import Lazy, gather_all, shard_of
from rewriter.parallel.splitting import runs_whole
from rewriter.plan.fallback import Fallback
from rewriter.plan.graph import Plan
from rewriter.timing.race import device_of

if TYPE_CHECKING:
    from rewriter.parallel.calls import Parallel


class _Vote(NamedTuple):
    schedule: Schedule | None  # None if the rank has run the block whole
    numbers: list[float]  # that the graph computes with, such as a LoRA's strength
    faults: Faults


class Turn:
    """Every rank votes once on whether it is split, however many tries it takes."""

    def __init__(self, parallel: "Parallel", path: str, ruled_out: Fallback | None = None) -> None:
        self._parallel, self._team, self._path, self._ruled_out = parallel, parallel.team, path, ruled_out
        self._topic, self._has_voted = f"the block {path}".rstrip(), ruled_out is not None
        self.faults: Faults = {}
        self.why_whole: Fallback | None = None  # if its split graph did not run

    def end(self) -> None:
        if not self._has_voted:
            self._team.meet(self._topic, _Vote(None, [], dict(self.faults)))

    def run(self, graph: Compiled, inputs: Sequence[Any], source: str) -> Any:
        rewrite = graph.rewrite
        if rewrite and rewrite.run.boundary and rewrite.needs_check and not rewrite.has_run:
            self._check(graph, inputs)
        if not (graph.rewrite and (boundary := graph.rewrite.run.boundary)):
            gather_all(inputs, source)
            return graph(inputs)
        schedule = boundary.sizes(inputs)
        for position, layout in zip(boundary.sharded, schedule.inputs, strict=True):
            if (shard := shard_of(inputs[position])) and shard.layout != layout:
                shard.gather(source)
        gather_all([inputs[i] for i in boundary.kept if type(inputs[i]) is Lazy], source)
        vote = _Vote(schedule, _numbers(graph.plan, inputs), dict(self.faults))
        while not self._has_voted:
            if outputs := self._team.together(self._topic, vote, partial(self._count, graph, inputs, vote)):
                return outputs
        gather_all(inputs, source)
        self.why_whole = self._ruled_out
        return graph.captured(*inputs)

    def _check(self, graph: Compiled, inputs: Sequence[Any]) -> None:
        gather_all(inputs)
        try:
            graph(inputs)
        except torch.OutOfMemoryError:
            graph.plan.unchecked.append("one device has too little memory for the work of all ranks")

    def _count(self, graph: Compiled, inputs: Sequence[Any], own: _Vote, votes: Sequence[_Vote]) -> Any:
        """Runs the graph if all can. A rank that has yet to leave out what another found at fault compiles again."""
        other = next((rank for rank, vote in enumerate(votes) if vote.schedule != own.schedule), None)
        if other is not None:
            self._has_voted = True
            self._ruled_out = runs_whole(f"rank {other} has not split it alike; see that rank's report")
        for rank, vote in enumerate(votes):
            for culprit in (x for x in vote.faults if x not in own.faults):
                raise Faulty(Culprit(*culprit), f"on rank {rank}, {vote.faults[culprit]}")
        if self._has_voted or any(vote.faults.keys() != own.faults.keys() for vote in votes):
            return None
        self._has_voted = True
        if other := next((rank for rank, vote in enumerate(votes) if vote.numbers != votes[0].numbers), None):
            self._ruled_out = runs_whole(f"ranks 0 and {other} have different numbers in it, such as a LoRA's strength")
            self._parallel.has_other_numbers = True
            return None
        assert own.schedule
        return self._team.run(
            own.schedule.steps, device_of(inputs), partial(self._on_shards, graph, inputs, own.schedule)
        )

    def _on_shards(self, graph: Compiled, inputs: Sequence[Any], schedule: Schedule, link: Link) -> Any:
        def part(x: Tensor, layout: Layout) -> Tensor:
            shard = shard_of(x)
            return shard.local.contiguous() if shard else part_of(x, *layout, self._team.size, link.rank)

        boundary, split = graph.rewrite and graph.rewrite.run.boundary, graph.plan.split
        assert graph.rewrite and boundary and split
        self._parallel.sample(self._path, inputs)
        own = graph.rewrite.run.on_shards(*boundary.inputs(inputs, part))
        graph.rewrite.has_run = True
        sizes = [step.sent(boundary.ranks) for step in schedule.steps]
        if sizes != [x.bytes for x in split.collectives]:
            split.collectives = [replace(x, bytes=size) for x, size in zip(split.collectives, sizes, strict=False)]
        return boundary.outputs(
            own, schedule, lambda position, *form: self._parallel.lazy(self._path, own[position], *form)
        )


def _numbers(plan: Plan, inputs: Sequence[Any]) -> list[float]:
    """A float may be a constant on one rank and an input on another. As a constant, 0 or 1 may have been dropped."""
    given = (x.item() for x in inputs if type(x) is Tensor and not x.dim() and x.is_cpu and x.dtype == torch.float64)
    return sorted(x for x in {*(plan.split.constants if plan.split else ()), *given} - {0, 1} if x == x)
