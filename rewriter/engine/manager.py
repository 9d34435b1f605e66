"""Runs passes stage by stage, and checks the graph after each."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from rewriter.engine.edit import ORIGIN, check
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


SNAPSHOTS = ("captured", "normalized", "recognized", "fused", "lowered")  # the graph as traced, and after each stage


def run_passes(unit: Unit, passes: Sequence[Pass]) -> None:
    """Within a stage, passes keep the order in which they were given."""
    unit.snapshot(SNAPSHOTS[0])
    for stage in Stage:
        for step in passes:
            if step.stage == stage:
                _run(step, unit)
        if stage == Stage.NORMALIZE:
            for node in unit.graph.nodes:
                node.meta[ORIGIN] = node.name
        unit.snapshot(SNAPSHOTS[stage])
    unit.module.recompile()


def _run(step: Pass, unit: Unit) -> None:
    start = time.perf_counter()
    try:
        step.run(unit)
        check(unit.graph)
    except Exception as error:
        raise RewriteError(f"the pass {step.name} failed: {summary(error)}") from error
    unit.log.events.append(PassRan(step.stage.name.lower(), step.name, time.perf_counter() - start))
