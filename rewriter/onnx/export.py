"""Writes the whole model as one graph, in which each op is one node."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from rewriter.engine.unit import Unit
from rewriter.errors import RewriteError
from rewriter.onnx.capture import FlatCall, Program, capture_call
from rewriter.options import Options
from rewriter.pipeline import passes_for, run_passes
from rewriter.plan.graph import SNAPSHOTS, Plan

EXTERNAL_DATA_BYTES = 1 << 30  # well below the 2 GB that one protobuf message can hold
_PACKAGES = ("onnx", "onnxscript")


def write_onnx(
    module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options, stage: str, path: Path
) -> list[str]:
    """Writes `path`, and beside it the weights if they are large. Returns remarks for the user."""
    if stage == "lowered":
        raise ValueError("a platform's kernels have no ONNX form, so the stage cannot be 'lowered'; use 'fused'")
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise RewriteError(f"the ONNX export needs {' and '.join(missing)}: pip install 'rewriter[onnx]'")
    from rewriter.onnx.file import save
    from rewriter.onnx.translate import translate

    call = FlatCall(module, args, kwargs)
    program = capture_call(call)
    plan = _rewrite(program, options, stage)
    model = translate(program)
    return [*_rewrites(plan), *call.remarks(), *save(model, program.weights, path, EXTERNAL_DATA_BYTES)]


def _rewrite(program: Program, options: Options, stage: str) -> Plan:
    platform = options.platform_for(program.tensors.values())
    unit = Unit(program.module, Plan(), {}, "")
    run_passes(unit, [step for step in passes_for(options, platform) if step.stage <= SNAPSHOTS.index(stage)])
    return unit.plan


def _rewrites(plan: Plan) -> Iterator[str]:
    if counts := Counter(site.op for site in plan.matches):
        yield f"Rewritten: {', '.join(f'{count} {op}' for op, count in counts.items())}."
    for (op, reason), count in Counter((miss.op, miss.reason) for miss in plan.near_misses).items():
        yield f"Not rewritten: {count} {op}, because {reason}."
