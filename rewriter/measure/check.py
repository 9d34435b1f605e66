"""Runs a compiled graph: checks its first call against the original, and recovers when it fails."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from rewriter.engine.step import Step
from rewriter.errors import summary
from rewriter.measure.blame import Bisection, Culprit, Faulty, approximations, failing_kernel, is_accepted, left_out
from rewriter.measure.comparison import Outcome, Reference, Replay, agree
from rewriter.measure.effects import Effects
from rewriter.measure.pace import Pace
from rewriter.plan.graph import NO_BACKEND, Fallback, Plan
from rewriter.torch_internals.tensors import is_ordinary, storage_id

_OVERLAP = Fallback("aliases", "it writes to an input that shares memory with another, so that call ran as captured")


@dataclass
class Rewrite:
    run: Callable[[Sequence[Any], Step | None], Any]
    lowered: GraphModule  # as it was before the backend had it
    bisection: Bisection | None  # a graph that was stored has none
    needs_check: bool
    has_run: bool = False


@dataclass
class Compiled:
    """Runs the rewritten graph, or the captured one if there is none or once it has failed."""

    plan: Plan
    captured: Callable[..., Any]
    effects: Effects | None = None  # None if they are not known
    snapshots: Mapping[str, GraphModule] | None = None
    in_aten: GraphModule | None = None  # the captured graph in a form that can be stored
    rewrite: Rewrite | None = None
    pace: Pace | None = None

    def suits(self, size: int) -> bool:
        return self.pace is None or self.pace.limit is None or size < self.pace.limit

    @property
    def is_at_fault(self) -> bool:
        return self.plan.has_given_up and self.pace is None

    def replay(self, inputs: Sequence[Any]) -> Replay:
        assert self.effects
        return Replay(inputs, self.effects.written, self.effects.may_draw)

    def reference(self, replay: Replay) -> Reference:
        assert self.effects
        return Reference(replay, self.captured, self.effects.decides)

    def __call__(self, inputs: Sequence[Any], step: Step | None = None) -> Any:
        if (rewrite := self.rewrite) is None or (effects := self.effects) is None:
            return self.captured(*inputs)
        if effects.written and self.plan.backend != NO_BACKEND and _overlap(inputs, effects.written):
            # The passes allow for that, but a backend takes its inputs to be apart.
            if _OVERLAP not in self.plan.fallbacks:
                self.plan.fallbacks.append(_OVERLAP)
            return self.captured(*inputs)

        def run(*given: Any) -> Any:
            return rewrite.run(given, step)

        is_new = not rewrite.has_run or bool(self.pace and self.pace.is_due)
        return self._run(rewrite, run, inputs, is_new and not effects.unrepeatable)

    def _run(self, rewrite: Rewrite, run: Callable[..., Any], inputs: Sequence[Any], is_watched: bool) -> Any:
        assert self.effects
        # An operator that the machine lacks fails on the first call, so only that one pays for copies of the inputs.
        replay = self.replay(inputs) if is_watched else None
        reference = self._reference_if_possible(replay, inputs) if rewrite.needs_check and not rewrite.has_run else None
        try:
            outcome = replay.run(run) if replay else Outcome(run(*inputs), [], [])
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) or (self.effects.written and not replay):
                raise
            failure = error
        else:
            if replay and reference:
                outcome = self._checked(rewrite, replay, reference, outcome)
            if replay:
                with suppress(torch.OutOfMemoryError):  # of the original, which is then no way out
                    if self.rewrite and self.pace and (loss := self.pace.loss(replay, self.captured, run)):
                        self.give_up(loss)
                replay.settle_on(outcome)
            rewrite.has_run = True
            return outcome.returned
        return self._recover(rewrite, failure, replay or self.replay(inputs))

    def _reference_if_possible(self, replay: Replay | None, inputs: Sequence[Any]) -> Reference | None:
        assert self.effects
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        reason = "its tensors hold no values" if any(x.is_meta for x in tensors) else self.effects.unrepeatable
        if replay and not reason:
            try:
                return self.reference(replay)  # if the inputs are at fault, this raises the model's own error
            except torch.OutOfMemoryError:
                reason = "the original needs more memory than there is"
        self.plan.unchecked.append(reason)
        return None

    def _checked(self, rewrite: Rewrite, replay: Replay, reference: Reference, outcome: Outcome) -> Outcome:
        """The outcome that the caller may have."""
        bisection, allowed = rewrite.bisection, approximations(self.plan)
        assert bisection
        try:
            if reference.accepts(outcome):
                return outcome
            if not reference.is_repeatable():
                reason = "its result differs from the original's, which is another each time, so it runs as captured"
                self.give_up(Fallback("check", reason))
                return reference.outcome
            if allowed:
                is_sound = is_accepted(partial(bisection.without, allowed), replay, reference)
                if is_sound and agree(outcome, replay.run(rewrite.lowered)):
                    return outcome
            else:
                is_sound = is_accepted(lambda: rewrite.lowered, replay, reference)
            fault = f"the result failed the check of the first call, with {reference.judge(outcome)}"
            backend = None if self.plan.backend in ("", NO_BACKEND) else Culprit("backend", self.plan.backend)
            culprit = backend if is_sound else bisection.first_at_fault(replay, reference, allowed)
        except Exception as error:  # out of memory, or a result of a class that cannot be compared
            self.plan.unchecked.append(f"comparing the results failed: {summary(error)}")
            return reference.outcome
        if culprit is None or culprit in bisection.known:
            self.give_up(Fallback("check", f"{fault}. No one thing is at fault, so the region runs as captured"))
            return reference.outcome
        raise self._blaming(Faulty(culprit, fault), replay)

    def _recover(self, rewrite: Rewrite, failure: Exception, replay: Replay) -> Any:
        assert self.effects
        faulty = None if self.effects.unrepeatable else failing_kernel(rewrite.lowered, replay)
        outcome = replay.run(self.captured)  # if the inputs are at fault, this raises the model's own error
        if faulty is None:
            self.give_up(Fallback("compile", f"the compiled graph failed to run: {summary(failure)}"))
            return outcome.returned
        raise self._blaming(faulty, replay)

    def _blaming(self, faulty: Faulty, replay: Replay) -> Faulty:
        replay.rewind()
        self.give_up(left_out(faulty.culprit, faulty.fault))
        return faulty

    def give_up(self, fallback: Fallback) -> None:
        self.rewrite = None
        if self.pace and not self.pace.has_given_way:  # a larger call may be faster, but will be no more right
            self.pace = None
        self.plan.give_up(fallback)


def _overlap(inputs: Sequence[Any], written: Sequence[int]) -> bool:
    """Whether an input that is written to shares its memory with another."""
    memory = {i: storage_id(x) for i, x in enumerate(inputs) if isinstance(x, Tensor) and is_ordinary(x)}
    shared = list(memory.values())
    return any(shared.count(memory[i]) > 1 for i in written if i in memory)
