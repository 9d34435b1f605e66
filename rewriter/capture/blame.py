"""Finds the rule, pass, kernel or backend that is at fault when a graph fails or gives a wrong result."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from rewriter.engine.edit import KERNEL, copy_of
from rewriter.engine.log import GraphLog, Lowered
from rewriter.engine.manager import run_passes
from rewriter.engine.nodes import value
from rewriter.engine.unit import Unit
from rewriter.errors import summary
from rewriter.options import Culprit, Faults, Options
from rewriter.platforms.platform import Platform
from rewriter.review.comparison import Reference, Replay
from rewriter.torch_internals import fake_mode, retracing


class Faulty(Exception):
    """The graph has to be compiled again without the culprit. Its inputs are as they were before the call."""

    def __init__(self, culprit: Culprit, fault: str) -> None:
        super().__init__(culprit, fault)
        self.culprit, self.fault = culprit, fault


@dataclass(frozen=True)
class Recipe:
    """How a graph was rewritten, so that it can be done again with less."""

    traced: Unit  # before any pass, but with the log of them all
    options: Options
    platform: Platform
    faults: Faults

    @property
    def approximations(self) -> list[Culprit]:
        sites = (event for event in self.traced.log.events if isinstance(event, Lowered))
        return [Culprit("kernel", site.kernel) for site in sites if site.approximation]

    def without(self, culprits: Sequence[Culprit]) -> GraphModule:
        unit = replace(self.traced, module=copy_of(self.traced.module), log=GraphLog())
        faults = {**self.faults, **dict.fromkeys(culprits, "it is under suspicion")}
        with retracing(fake_mode(value(unit.graph.find_nodes(op="placeholder")))):
            run_passes(unit, self.options.passes_for(self.platform, faults))
        return unit.module

    def first_at_fault(self, replay: Replay, reference: Reference) -> Culprit | None:
        """The first thing in the pipeline with which the result is wrong. The user's approximations stay out."""
        allowed = self.approximations
        suspects = [x for x in self.options.suspects(self.platform, self.traced.log) if x not in allowed]

        def is_wrong_with(count: int) -> bool:
            return not is_accepted(lambda: self.without([*allowed, *suspects[count:]]), replay, reference)

        count = bisect_left(range(len(suspects)), True, key=is_wrong_with)
        return suspects[count - 1] if count else None


def is_accepted(make: Callable[[], Callable[..., Any]], replay: Replay, reference: Reference) -> bool:
    try:
        return reference.accepts(replay.run(make()))
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return False


def failing_kernel(lowered: GraphModule, replay: Replay) -> Faulty | None:
    """The kernel in which the graph raises when it runs as it is, if it does."""

    class Blaming(Interpreter):
        def run_node(self, node: Node) -> Any:
            self.kernel = node.meta.get(KERNEL)
            return super().run_node(node)

    interpreter = Blaming(lowered)
    interpreter.extra_traceback = False
    try:
        replay.run(interpreter.run)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if interpreter.kernel:
            return Faulty(Culprit("kernel", interpreter.kernel), f"it failed to run: {summary(error)}")
    return None
