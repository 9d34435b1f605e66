"""Finds the rule, pass, kernel or backend that is at fault when a graph fails or gives a wrong result."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Interpreter, Node

from rewriter.errors import summary
from rewriter.ir.edit import KERNEL
from rewriter.ir.kernel import Kernel
from rewriter.ir.passes import Pass, Stage
from rewriter.ir.rule import Fusion, Rule, name_of
from rewriter.numerics.liveness import require_live_devices
from rewriter.numerics.reference import Reference
from rewriter.numerics.snapshot import Replay
from rewriter.plan.fallback import Fallback, Kind
from rewriter.plan.graph import PLAIN, Plan


class Culprit(NamedTuple):
    """Something that can be left out of a compile."""

    kind: Kind  # PASS, RULE, KERNEL or BACKEND
    name: str


Faults = Mapping[Culprit, str]  # each with what it did


class CompileAgain(Exception):
    """A graph has failed, and another is to take its place. Its inputs are as they were before the call."""


class Faulty(CompileAgain):
    """The next graph is to be without the culprit."""

    def __init__(self, culprit: Culprit, fault: str) -> None:
        super().__init__(culprit, fault)
        self.culprit, self.fault = culprit, fault


def left_out(culprit: Culprit, fault: str) -> Fallback:
    return Fallback(culprit.kind, f"the {culprit.kind} {culprit.name} is left out, because {fault}")


def suspects(plan: Plan, passes: Sequence[Pass], rules: Sequence[Rule], kernels: Sequence[Kernel]) -> list[Culprit]:
    """What has had a hand in a graph, in the order in which it did. What could have had one comes last."""

    def of_stage(*stages: Stage) -> list[Culprit]:
        return [Culprit(Kind.PASS, step.name) for step in passes if step.stage in stages]

    in_order = [
        *of_stage(Stage.NORMALIZE),
        *(Culprit(Kind.RULE, site.rule) for site in plan.matches if site.rule),
        *of_stage(Stage.RECOGNIZE, Stage.FUSE),
        *(Culprit(Kind.KERNEL, site.kernel) for site in plan.sites if site.kernel != PLAIN),
        *of_stage(Stage.LOWER),
        *(Culprit(Kind.RULE, name_of(rule)) for rule in rules if not isinstance(rule, Fusion)),
        *(Culprit(Kind.KERNEL, kernel.name) for kernel in kernels),
    ]
    return list(dict.fromkeys(in_order))


def approximations(plan: Plan) -> list[Culprit]:
    """The user asked for these by name, and so they are no suspects."""
    return [Culprit(Kind.KERNEL, site.kernel) for site in plan.sites if site.approximation]


@dataclass(frozen=True)
class Bisection:
    suspects: Sequence[Culprit]
    without: Callable[[Sequence[Culprit]], GraphModule]  # rewrites the graph again
    known: Faults  # what was left out already

    def first_at_fault(self, replay: Replay, reference: Reference, allowed: Sequence[Culprit]) -> Culprit | None:
        """The first thing in the pipeline with which the result is wrong. Those that are `allowed` to be stay out."""
        suspects = [x for x in self.suspects if x not in allowed]

        def is_wrong_with(count: int) -> bool:
            return not is_accepted(lambda: self.without([*allowed, *suspects[count:]]), replay, reference)

        count = bisect_left(range(len(suspects)), True, key=is_wrong_with)
        return suspects[count - 1] if count else None


def is_accepted(make: Callable[[], Callable[..., Any]], replay: Replay, reference: Reference) -> bool:
    try:
        return reference.accepts(replay.run(make()))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        require_live_devices(replay.inputs, error)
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
        require_live_devices(replay.inputs, error)
        if interpreter.kernel:
            return Faulty(Culprit(Kind.KERNEL, interpreter.kernel), f"it failed to run: {summary(error)}")
    return None
