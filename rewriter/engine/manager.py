"""Runs passes stage by stage, and checks the graph after each."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum

from rewriter.engine.edit import check
from rewriter.engine.log import PassRan
from rewriter.engine.unit import Unit
from rewriter.errors import RewriteError, summary


class Stage(IntEnum):
    NORMALIZE = 1  # exact clean-ups that leave rules less to know
    RECOGNIZE = 2  # subgraphs become ops
    FUSE = 3  # groups of ops become one
    LOWER = 4  # ops become a platform's kernels


@dataclass(frozen=True)
class Pass:
    name: str
    stage: Stage
    run: Callable[[Unit], None]


def run_passes(unit: Unit, passes: Iterable[Pass]) -> None:
    """Within a stage, passes keep the order in which they were given."""
    for step in sorted(passes, key=lambda step: step.stage):
        start = time.perf_counter()
        try:
            step.run(unit)
            check(unit.graph)
        except Exception as error:
            raise RewriteError(f"the pass {step.name} failed: {summary(error)}") from error
        unit.log.events.append(PassRan(step.stage.name.lower(), step.name, time.perf_counter() - start))
    unit.module.recompile()
