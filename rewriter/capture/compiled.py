"""Runs a compiled graph: checks its first call against the original, and recovers when it fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from rewriter.backends import EAGER
from rewriter.capture.blame import Faulty, Recipe, failing_kernel, is_accepted
from rewriter.capture.effects import Effects
from rewriter.capture.to_aten import InnerTensor
from rewriter.engine.log import Fallback, GraphLog, Lowered, Unchecked
from rewriter.engine.step import Step
from rewriter.errors import summary
from rewriter.options import Culprit
from rewriter.review.comparison import Outcome, Reference, Replay, agree
from rewriter.torch_internals import is_ordinary, storage_id

_OVERLAP = Fallback("aliases", "it writes to an input that shares memory with another, so that call ran as captured")


def left_out(culprit: Culprit, fault: str) -> Fallback:
    return Fallback(culprit.kind, f"the {culprit.kind} {culprit.name} is left out, because {fault}")


@dataclass
class Rewrite:
    run: Callable[[Sequence[Any], Step | None], Any]
    lowered: GraphModule  # as it was before the backend had it
    recipe: Recipe
    needs_check: bool
    has_run: bool = False


@dataclass
class Compiled:
    """Runs the rewritten graph, or the captured one if there is none or once it has failed."""

    log: GraphLog
    captured: Callable[..., Any]
    rewrite: Rewrite | None = None
    effects: Effects | None = None  # None if they are not known
    inner: Sequence[InnerTensor] = ()

    def all_inputs(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """What every form of the graph takes."""
        return [*inputs, *(x.of(inputs) for x in self.inner)]

    def replay(self, inputs: Sequence[Any]) -> Replay:
        assert self.effects
        return Replay(inputs, self.effects.written, self.effects.may_draw)

    def reference(self, replay: Replay) -> Reference:
        assert self.effects
        return Reference(replay, self.captured, self.effects.decides)

    def __call__(self, inputs: Sequence[Any], step: Step | None = None) -> Any:
        if (rewrite := self.rewrite) is None or (effects := self.effects) is None:
            return self.captured(*inputs)
        if effects.written and self.log.backend != EAGER.name and _overlap(inputs, effects.written):
            # The passes allow for that, but a backend takes its inputs to be apart.
            if _OVERLAP not in self.log.events:
                self.log.events.append(_OVERLAP)
            return self.captured(*inputs)
        return self._run(rewrite, lambda *given: rewrite.run(given, step), inputs)

    def _run(self, rewrite: Rewrite, run: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        assert self.effects
        # An operator that the machine lacks fails on the first call, so only that one pays for copies of the inputs.
        replay = None if rewrite.has_run or self.effects.unrepeatable else self.replay(inputs)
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
        self.log.events.append(Unchecked(reason))
        return None

    def _checked(self, rewrite: Rewrite, replay: Replay, reference: Reference, outcome: Outcome) -> Outcome:
        """The outcome that the caller may have."""
        recipe = rewrite.recipe
        try:
            if reference.accepts(outcome):
                return outcome
            if not reference.is_repeatable():
                reason = "its result differs from the original's, which is another each time, so it runs as captured"
                self.give_up(Fallback("check", reason))
                return reference.outcome
            if recipe.approximations:
                is_sound = is_accepted(partial(recipe.without, recipe.approximations), replay, reference)
                if is_sound and agree(outcome, replay.run(rewrite.lowered)):
                    return outcome
            else:
                is_sound = is_accepted(lambda: rewrite.lowered, replay, reference)
            fault = f"the result failed the check of the first call, with {reference.judge(outcome)}"
            backend = None if self.log.backend in ("", EAGER.name) else Culprit("backend", self.log.backend)
            culprit = backend if is_sound else recipe.first_at_fault(replay, reference)
        except Exception as error:  # out of memory, or a result of a class that cannot be compared
            self.log.events.append(Unchecked(f"comparing the results failed: {summary(error)}"))
            return reference.outcome
        if culprit is None or culprit in recipe.faults:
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
        self.rewrite, self.log.has_given_up = None, True
        self.log.events[:] = [event for event in self.log.events if not isinstance(event, Lowered)]
        self.log.events.append(fallback)


def _overlap(inputs: Sequence[Any], written: Sequence[int]) -> bool:
    """Whether an input that is written to shares its memory with another."""
    memory = {i: storage_id(x) for i, x in enumerate(inputs) if isinstance(x, Tensor) and is_ordinary(x)}
    shared = list(memory.values())
    return any(shared.count(memory[i]) > 1 for i in written if i in memory)
