"""A pass, and the stage in which it runs."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from rewriter.errors import RewriteError, summary
from rewriter.ir.edit import check
from rewriter.ir.unit import Unit
from rewriter.plan.graph import PassRun


class Stage(IntEnum):
    NORMALIZE = 1  # exact clean-ups that leave rules less to know
    RECOGNIZE = 2  # subgraphs become ops
    FUSE = 3  # clean-ups around the ops, each of which is now one node; a `Fusion` needs kernels, and so comes later
    LOWER = 4  # groups of ops, and then single ops, become a platform's kernels


@dataclass(frozen=True)
class Pass:
    name: str
    stage: Stage
    run: Callable[[Unit], None]


def run_pass(step: Pass, unit: Unit) -> None:
    start = time.perf_counter()
    try:
        step.run(unit)
        check(unit.graph)
    except Exception as error:
        raise RewriteError(f"the pass {step.name} failed: {summary(error)}") from error
    unit.plan.passes.append(PassRun(step.stage.name.lower(), step.name, time.perf_counter() - start, 0, 0, False))
