"""What is kept under a key: a graph's code, the sizes that it holds for, and its Plan."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import uuid4

from rewriter._torch.tensors import Conditions
from rewriter.cache.key import Key, Unstorable
from rewriter.cache.pickling import dumps, loads
from rewriter.errors import summary
from rewriter.ir.prologue import Program
from rewriter.numerics.bisection import CompileAgain, Culprit, approximations
from rewriter.numerics.check import Compiled, Rewrite
from rewriter.numerics.reference import Reference
from rewriter.numerics.snapshot import Outcome, Replay
from rewriter.plan.fallback import Reporting
from rewriter.plan.graph import Names

_APPROXIMATE = "it is stored code that holds an approximation, which may differ from the original"


class Stale(CompileAgain):
    """Code that was compiled for another trace has failed."""


class Restored(Compiled):
    """It is checked against its own trace like any other, but cannot be searched for a culprit."""

    def _failed(self, rewrite: Rewrite, replay: Replay, reference: Reference, outcome: Outcome) -> Outcome:
        fault = f"its result failed the check of the first call, with {reference.judge(outcome)}"
        replay.rewind()
        raise Stale(fault)

    def _recover(self, rewrite: Rewrite, failure: Exception, replay: Replay) -> Any:
        replay.run(self.captured)  # if the inputs are at fault, this raises the model's own error
        replay.rewind()
        raise Stale(f"it failed to run: {summary(failure)}")


@dataclass(eq=False)
class Artifact:
    graph: Compiled  # in one that was read from disk, this has no code
    key: Key | None = None
    conditions: Conditions = ([], "True")
    names: Names = ()
    left_out: frozenset[Culprit] = frozenset()  # of its compile
    why_no_key: str = ""
    name: str = field(default_factory=lambda: uuid4().hex[:20])  # the same in its copies, and in every process
    code: tuple[bytes, bytes] | None = field(default=None, repr=False)  # around the graph, and the graph, pickled

    @property
    def size(self) -> int:
        """That of the largest call that its kernels were chosen for."""
        return (self.graph.tuned_range and self.graph.tuned_range.size) or 0

    @property
    def has_passed(self) -> bool:
        """Its first call, if it has any code to fail with."""
        return self.graph.rewrite is None or self.graph.rewrite.has_run

    def pickled(self) -> bytes:
        if not self.key or self.key.why_local:
            raise Unstorable(self.key.why_local if self.key else self.why_no_key)
        graph, tuned_range = self.graph, self.graph.tuned_range
        try:
            if graph.rewrite and not self.code:
                self.code = dumps(((run := graph.rewrite.run).boundary, run.prologue)), dumps(run.main)
        except Unstorable:
            raise
        except Exception as error:
            raise Unstorable(f"its compiled code cannot be stored: {summary(error)}") from error
        tuned_range = tuned_range and replace(
            tuned_range, would_choose_otherwise=tuned_range.would_choose_otherwise and _always
        )
        return pickle.dumps(replace(self, graph=Compiled(graph.plan, _always, graph.effects, tuned_range=tuned_range)))

    def for_trace(
        self, captured: Callable[..., Any], fakes: Sequence[Any], names: Names, checks: bool, may_grow: bool
    ) -> "Artifact":
        """A copy with a check and a Plan of its own. If it `may_grow`, a much larger call asks for a new graph."""
        plan, tuned_range = self.graph.plan.renamed(self.names, names), self.graph.tuned_range
        if tuned_range:
            was_timed, has_given_way = bool(tuned_range.would_choose_otherwise), tuned_range.has_given_way and may_grow
            tuned_range = replace(tuned_range, may_give_way=False, is_due=False, has_given_way=has_given_way)
            tuned_range.would_choose_otherwise = _always if was_timed and may_grow else None
        graph = Restored(plan, captured, self.graph.effects, tuned_range=tuned_range)
        if program := self._program(fakes):
            if isinstance(program.main, Reporting) and program.main.fallbacks is None:
                program.main.fallbacks = plan.fallbacks
            if checks and approximations(plan) and _APPROXIMATE not in plan.unchecked:
                plan.unchecked.append(_APPROXIMATE)
            graph.rewrite = Rewrite(program, None, None, checks and not approximations(plan))
        return replace(self, graph=graph, names=names)

    def _program(self, fakes: Sequence[Any]) -> Program | None:
        if self.graph.rewrite:
            return self.graph.rewrite.run
        if not self.code or self.graph.plan.has_given_up:
            return None
        boundary, prologue = loads(self.code[0], list)

        def example_inputs() -> Sequence[Any]:
            given = boundary.fake_inputs(fakes) if boundary else fakes
            return prologue.fake_inputs(given) if prologue else given

        return Program(prologue, loads(self.code[1], example_inputs), boundary)


def _always(*args: Any) -> bool:
    """Stored kernels cannot be timed again, so others might always win."""
    return True
