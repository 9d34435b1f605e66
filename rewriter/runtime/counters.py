"""Counts the calls of a model's regions. Any thread may read the counts while others call the model."""

import threading
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain

from rewriter.plan.calls import Calls, Cause
from rewriter.plan.fallback import MOST_CAUSES, Fallback, Kind
from rewriter.plan.graph import Plan

_NO_GAIN = Fallback(Kind.NO_GAIN, "the region's own code is no slower than its graph, or was being timed against it")
_NO_GRAPH = Fallback(Kind.NO_GRAPH, "Dynamo captured nothing in it, or is turned off")


class Counters:
    def __init__(self) -> None:
        # The calls that must stay fast add to these themselves. Python switches no thread within such an addition.
        self.optimized = self.bypassed = 0
        self._as_written: Counter[Hashable] = Counter()
        self._first: dict[Hashable, Fallback] = {}  # of each cause
        self._lock = threading.Lock()

    def count_as_written(self, why: Fallback) -> None:
        with self._lock:
            if why.cause not in self._first and len(self._first) >= MOST_CAUSES:
                why = Fallback(why.kind, "further causes of this kind")
            self._first.setdefault(why.cause, why)
            self._as_written[why.cause] += 1

    def count(self, plans: Sequence[Plan], of_pieces: Iterable[Fallback]) -> None:
        """A call in pieces is optimized if any of them is, unless one found no graph that fits."""
        given_up = [plan.fallbacks[-1] for plan in plans if plan.has_given_up]
        causes = [*given_up, *of_pieces]
        at_the_limit = [why for why in causes if why.kind == Kind.RECOMPILES]
        if at_the_limit or len(given_up) == len(plans):
            self.count_as_written(next(chain(at_the_limit, causes), _NO_GRAPH))
        else:
            self.optimized += 1

    def read(self) -> Calls:
        with self._lock:
            counts = [(_NO_GAIN, self.bypassed), *((self._first[x], n) for x, n in self._as_written.items())]
        causes = [Cause(why.kind, why.reason, count) for why, count in counts if count]
        return Calls(self.optimized, sum(x.count for x in causes), causes)
