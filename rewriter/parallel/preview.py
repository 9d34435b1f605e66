"""Runs the original code in one process, with lazy results where ranks would have them, to see what is gathered."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rewriter.ir.boundary import Layout
from rewriter.numerics.check import Compiled
from rewriter.parallel.axes import order_of
from rewriter.parallel.calls import Parallel
from rewriter.parallel.channel import Channel
from rewriter.parallel.lazy import gather_all
from rewriter.parallel.team import Team
from rewriter.parallel.turn import Turn


class Echo(Channel):
    """Every rank says what this one does."""

    def __init__(self, ranks: int) -> None:
        self.rank, self.size, self.interrupt = 0, ranks, None

    def compare(self, note: object) -> list[Any]:
        return [note] * self.size


class _Alone(Team):
    """Its shards are whole."""

    def _gather(self, serial: int) -> None:
        (shard := self._shards.pop(serial)).fill(lambda: shard.local)


class _Turn(Turn):
    def run(self, graph: Compiled, inputs: Sequence[Any], source: str) -> Any:
        split = graph.plan.split
        gather_all([x for i, x in enumerate(inputs) if not split or i not in split.inputs], source)
        gather_all(inputs)
        outputs = list(graph(inputs))
        for position, axis in split.results.items() if split else ():
            whole: Tensor = outputs[position]
            lazy = self._parallel.lazy(self._path, whole, Layout(axis, (whole.size(axis),)), order_of(whole))
            outputs = [lazy if x is whole else x for x in outputs]
        return outputs


class Preview(Parallel):
    turn = _Turn

    def __init__(self, ranks: int) -> None:
        super().__init__(_Alone(Echo(ranks)), None, lambda: None)
