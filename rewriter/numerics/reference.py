"""What the outcomes of a graph's rewritten forms are judged against: the original, also run in higher precision."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from rewriter.errors import summary
from rewriter.numerics.liveness import require_live_devices
from rewriter.numerics.snapshot import Outcome, Replay
from rewriter.numerics.tolerance import TOLERANCE, WITH_NEAR_TIES, Judgement
from rewriter.numerics.widening import higher_precision


class Reference:
    def __init__(self, replay: Replay, original: Callable[..., Any], decides: bool) -> None:
        self._replay, self._original = replay, original
        self._tolerance = WITH_NEAR_TIES if decides else TOLERANCE
        self.outcome = replay.run(original)

    @cached_property
    def _exact(self) -> list[Any] | str:
        """The original's results in higher precision, or why they cannot be had."""
        if not self.outcome.state.has_the_random_state_of(self._replay.start):
            return "its random numbers would be others in higher precision"

        def widely(*inputs: Any) -> Any:
            with higher_precision(self.outcome.seen):
                return self._original(*inputs)

        try:
            exact = self._replay.run(widely).seen
        except Exception as failure:
            require_live_devices(self._replay.inputs, failure.with_traceback(None))  # which frees that run's tensors
            return f"the run in higher precision failed ({summary(failure)})"
        shapes = [[getattr(x, "shape", None) for x in results] for results in (exact, self.outcome.seen)]
        return exact if shapes[0] == shapes[1] else "its results have other shapes in higher precision"

    def accepts(self, outcome: Outcome, baseline: Outcome | None = None) -> bool:
        """As `judge`, but it spares the run in higher precision where the two agree anyway."""
        return TOLERANCE.agree(outcome.seen, (baseline or self.outcome).seen) or self.judge(outcome, baseline).is_right

    def judge(self, outcome: Outcome, baseline: Outcome | None = None) -> Judgement:
        """The outcome may have the error that the baseline has, which by default is the original."""
        return self._tolerance.judge(outcome.seen, (baseline or self.outcome).seen, self._exact)

    def is_repeatable(self) -> bool:
        return TOLERANCE.agree(self._replay.run(self._original).seen, self.outcome.seen)
