"""Runs a compiled graph: checks its first call against the original, and recovers when it fails."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from rewriter._torch.tensors import is_ordinary
from rewriter.errors import summary
from rewriter.interrupts import raise_interrupt
from rewriter.ir.effects import Effects
from rewriter.ir.prologue import Program
from rewriter.numerics.bisection import (
    Bisection,
    CompileAgain,
    Culprit,
    Faulty,
    approximations,
    failing_kernel,
    is_accepted,
    left_out,
)
from rewriter.numerics.liveness import require_live_devices
from rewriter.numerics.reference import Reference
from rewriter.numerics.snapshot import Outcome, Replay
from rewriter.numerics.tolerance import Tolerance
from rewriter.plan.fallback import Fallback, Kind
from rewriter.plan.graph import NO_BACKEND, Plan
from rewriter.timing.race import clear_loss, device_of
from rewriter.timing.tuned_range import TunedRange, is_worth_timing

_APPROXIMATELY = Tolerance(roundings=8)  # a backend moves roundings, and an approximation amplifies them
_OVERLAP = Fallback(Kind.ALIASES, "it writes to an input that shares memory with another, so that call ran as captured")


@dataclass
class Rewrite:
    run: Program
    lowered: GraphModule | None  # as it was before the backend had it
    bisection: Bisection | None  # a graph that was stored has neither
    needs_check: bool
    has_run: bool = False


@dataclass
class Compiled:
    """Runs the rewritten graph, or the captured one if there is none or once it has failed."""

    plan: Plan
    captured: Callable[..., Any]
    effects: Effects | None = None  # None if they are not known
    snapshots: Mapping[str, GraphModule] | None = None
    rewrite: Rewrite | None = None
    tuned_range: TunedRange | None = None

    def suits(self, size: int) -> bool:
        return self.tuned_range is None or self.tuned_range.limit is None or size < self.tuned_range.limit

    @property
    def is_at_fault(self) -> bool:
        return self.plan.has_given_up and self.tuned_range is None

    @property
    def may_be_timed(self) -> bool:
        """Whether it was compiled in this process, and nothing is changed by running it some more times."""
        if not (self.rewrite and self.rewrite.lowered and self.effects) or self.effects.unrepeatable or self.plan.split:
            return False
        return self.rewrite.needs_check or not self.effects.may_hide_state

    def replay(self, inputs: Sequence[Any]) -> Replay:
        assert self.effects
        return Replay(inputs, self.effects)

    def reference(self, replay: Replay) -> Reference:
        assert self.effects
        return Reference(replay, self.captured, self.effects.decides)

    def __call__(self, inputs: Sequence[Any]) -> Any:
        if (rewrite := self.rewrite) is None or (effects := self.effects) is None:
            return self.captured(*inputs)
        if effects.written and self.plan.backend != NO_BACKEND and _overlap(inputs, effects.written):
            # The passes allow for that, but a backend takes its inputs to be apart.
            if _OVERLAP not in self.plan.fallbacks:
                self.plan.fallbacks.append(_OVERLAP)
            return self.captured(*inputs)
        if not effects.unrepeatable and (not rewrite.has_run or (self.tuned_range and self.tuned_range.is_due)):
            return self._first_call(rewrite, inputs)
        if rewrite.needs_check and not rewrite.has_run:
            self.plan.unchecked.append(effects.unrepeatable)
        try:
            result = rewrite.run(*inputs)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) or effects.written:
                raise
            failure = error
        else:
            rewrite.has_run = True
            return result
        raise_interrupt(failure)
        require_live_devices(inputs, failure)
        return self._recover(rewrite, failure, self.replay(inputs))

    def _first_call(self, rewrite: Rewrite, inputs: Sequence[Any]) -> Any:
        """An operator that the machine lacks fails on this call, so only this one pays for copies of the inputs."""
        replay = self.replay(inputs)
        reference = self._reference_if_possible(replay) if rewrite.needs_check and not rewrite.has_run else None
        try:
            outcome = replay.run(rewrite.run)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            failure = error
        else:
            if reference:
                outcome = self._passed(rewrite, replay, reference, outcome)
            shortage = None
            try:
                self._give_way_if_slower(replay)
            except torch.OutOfMemoryError as error:  # of the original, which is then no way out
                shortage = error.with_traceback(None)
            require_live_devices(inputs, shortage)  # on a device that drops its work, any check could pass
            rewrite.has_run = True
            return outcome.settle()
        raise_interrupt(failure)
        require_live_devices(inputs, failure)
        return self._recover(rewrite, failure, replay)

    def _give_way_if_slower(self, replay: Replay) -> None:
        if not (self.rewrite and (tuned := self.tuned_range)):
            return
        tuned.is_due, inputs = False, replay.inputs
        if tuned.may_give_way and is_worth_timing(inputs):
            original, ours = partial(self.captured, *inputs), partial(self.rewrite.run, *inputs)
            if times := clear_loss(original, ours, device_of(inputs), replay.rewound):
                reason = f"the compiled graph took {times} for the original, so that runs instead"
                self.give_way(Fallback(Kind.SLOWER, reason))

    def _reference_if_possible(self, replay: Replay) -> Reference | None:
        reason = "its tensors hold no values"
        if not any(x.is_meta for x in replay.inputs if isinstance(x, Tensor)):
            try:
                return self.reference(replay)  # if the inputs are at fault, this raises the model's own error
            except torch.OutOfMemoryError as error:
                require_live_devices(replay.inputs, error.with_traceback(None))  # which frees that run's tensors
                reason = "the original needs more memory than there is"
        self.plan.unchecked.append(reason)
        return None

    def _passed(self, rewrite: Rewrite, replay: Replay, reference: Reference, outcome: Outcome) -> Outcome:
        """The outcome that the caller may have. Unless that is the graph's own, the graph does not run again."""
        try:
            return outcome if reference.accepts(outcome) else self._failed(rewrite, replay, reference, outcome)
        except CompileAgain:
            raise
        except Exception as error:  # out of memory, or a result of a class that cannot be compared
            raise_interrupt(error)
            require_live_devices(replay.inputs, error)
            reason = f"its result could not be shown to be right ({summary(error)}), so the region runs as captured"
            self.give_up(Fallback(Kind.CHECK, reason))
            return reference.outcome

    def _failed(self, rewrite: Rewrite, replay: Replay, reference: Reference, outcome: Outcome) -> Outcome:
        bisection, lowered, allowed = rewrite.bisection, rewrite.lowered, approximations(self.plan)
        assert bisection and lowered
        if not reference.is_repeatable():
            reason = "its result differs from the original's, which is another each time, so it runs as captured"
            self.give_up(Fallback(Kind.CHECK, reason))
            return reference.outcome
        if allowed:
            is_sound = is_accepted(partial(bisection.without, allowed), replay, reference)
            if is_sound and _APPROXIMATELY.agree(outcome.seen, replay.run(lowered).seen):
                return outcome
        else:
            is_sound = is_accepted(lambda: lowered, replay, reference)
        fault = f"the result failed the check of the first call, with {reference.judge(outcome)}"
        backend = None if self.plan.backend in ("", NO_BACKEND) else Culprit(Kind.BACKEND, self.plan.backend)
        culprit = backend if is_sound else bisection.first_at_fault(replay, reference, allowed)
        if culprit is None or culprit in bisection.known:
            self.give_up(Fallback(Kind.CHECK, f"{fault}. No one thing is at fault, so the region runs as captured"))
            return reference.outcome
        raise self._blaming(Faulty(culprit, fault), replay)

    def _recover(self, rewrite: Rewrite, failure: Exception, replay: Replay) -> Any:
        assert self.effects and rewrite.lowered
        faulty = None if self.effects.unrepeatable else failing_kernel(rewrite.lowered, replay)
        outcome = replay.run(self.captured)  # if the inputs are at fault, this raises the model's own error
        if faulty is None:
            self.give_up(Fallback(Kind.COMPILE, f"the compiled graph failed to run: {summary(failure)}"))
            return outcome.returned
        raise self._blaming(faulty, replay)

    def _blaming(self, faulty: Faulty, replay: Replay) -> Faulty:
        replay.rewind()
        self.give_up(left_out(faulty.culprit, faulty.fault))
        return faulty

    @property
    def has_given_way(self) -> bool:
        return self.tuned_range is not None and self.tuned_range.has_given_way

    def give_way(self, fallback: Fallback) -> None:
        """To the original, until a much larger call comes."""
        if self.tuned_range:
            self.tuned_range.has_given_way = True
            self.give_up(fallback)

    def give_up(self, fallback: Fallback) -> None:
        self.rewrite = None
        if (
            self.tuned_range and not self.tuned_range.has_given_way
        ):  # a larger call may be faster, but will be no more right
            self.tuned_range = None
        self.plan.give_up(fallback)


def _overlap(inputs: Sequence[Any], written: Sequence[int]) -> bool:
    """Whether an input that is written to shares memory with another. Two storages may, as over one NumPy array."""
    storages = {i: x.untyped_storage() for i, x in enumerate(inputs) if isinstance(x, Tensor) and is_ordinary(x)}
    spans = {i: (x.data_ptr(), x.data_ptr() + x.nbytes()) for i, x in storages.items() if x.device.type != "meta"}
    pairs = ((spans[i], other) for i in written if i in spans for j, other in spans.items() if j != i)
    return any(a[0] < b[1] and b[0] < a[1] for a, b in pairs)
