"""A compiled graph as another process gets it. It is checked like any other, but cannot be searched for a culprit."""

import pickle
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import uuid4
from weakref import WeakKeyDictionary

from rewriter.errors import summary
from rewriter.measure.blame import approximations
from rewriter.measure.check import Compiled, Rewrite
from rewriter.measure.comparison import Outcome, Reference, Replay
from rewriter.plan.graph import Plan
from rewriter.store.pickling import dumps

_names: WeakKeyDictionary[Plan, str] = WeakKeyDictionary()


def name_of(plan: Plan) -> str:
    """Its graph's, which is the same in every process."""
    return _names.setdefault(plan, uuid4().hex)


class Stale(Exception):
    """Stored code has failed, and is not to be used again. The inputs are as they were before the call."""


class Restored(Compiled):
    def _checked(self, rewrite: Rewrite, replay: Replay, reference: Reference, outcome: Outcome) -> Outcome:
        if reference.accepts(outcome):
            return outcome
        fault = f"its result failed the check of the first call, with {reference.judge(outcome)}"
        replay.rewind()
        raise Stale(fault)

    def _recover(self, rewrite: Rewrite, failure: Exception, replay: Replay) -> Any:
        replay.run(self.captured)  # if the inputs are at fault, this raises the model's own error
        replay.rewind()
        raise Stale(f"it failed to run: {summary(failure)}")


@dataclass(frozen=True)
class StoredGraph:
    name: str  # the same for all entries that share the graph
    platform: str
    size: int  # of the largest call that its kernels were chosen for
    pickled: bytes = field(repr=False)

    @classmethod
    def of(cls, graph: Compiled) -> "StoredGraph":
        code = (graph.in_aten, graph.rewrite.run) if graph.rewrite else (None, None)
        pace = graph.pace and replace(graph.pace, would_choose_otherwise=None, may_give_way=False, is_due=False)
        was_timed = bool(graph.pace and graph.pace.would_choose_otherwise)
        pickled = dumps((graph.plan, graph.effects, pace, was_timed, code))
        return cls(name_of(graph.plan), graph.plan.platform, (pace and pace.size) or 0, pickled)

    def restored(self, needs_check: bool, may_grow: bool) -> Restored:
        """If it `may_grow`, a much larger call asks for a new graph, since this one cannot be timed any more."""
        plan, effects, pace, was_timed, (captured, run) = pickle.loads(self.pickled)
        graph = Restored(plan, captured, effects, pace=pace)
        _names[plan] = self.name
        if pace:
            pace.would_choose_otherwise = (lambda inputs: True) if was_timed and may_grow else None
            pace.has_given_way &= may_grow
        if run:
            graph.rewrite = Rewrite(run, captured, None, needs_check and not approximations(plan))
        return graph
