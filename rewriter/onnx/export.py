"""Writes the whole model as one graph, in which each op is one node: capture, rewrite, translate, save."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rewriter._torch.tensors import symbols_of
from rewriter.compiler.manager import PassManager
from rewriter.compiler.tuner import Ranking
from rewriter.errors import RewriteError, summary
from rewriter.frontend.progress import log
from rewriter.ir.nodes import value
from rewriter.ir.passes import run_passes
from rewriter.ir.unit import Unit
from rewriter.numerics.tolerance import Tolerance
from rewriter.onnx.call import FlatCall
from rewriter.onnx.capture import CapturedGraph, SpecializationError, capture_model, run_eagerly
from rewriter.onnx.repeats import run_counts
from rewriter.onnx.sizes import Axis, with_two_samples
from rewriter.options import Options
from rewriter.plan.graph import SNAPSHOTS, Plan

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

    failures = []
    for call, feature, doubled in _attempts(module, args, kwargs):
        try:
            model, weights, remarks = _convert(call, options, stage, doubled)
            break
        except Exception as failure:
            log.info("exporting with %s failed: %s", feature or "shared blocks", summary(failure))
            if feature:
                failures.append(f"The export has no {feature}, because {summary(failure)}.")
    else:
        model, weights, remarks = _convert(FlatCall(module, args, kwargs), options, stage, shares_blocks=False)
    return [*remarks, *failures, *save(model, weights, path)]


def _attempts(
    module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[tuple[FlatCall, str, list[str]]]:
    """Calls to export, each with what the file lacks if that fails, and the inputs whose batch of 1 was doubled."""
    call = FlatCall(module, args, kwargs, dynamic=True)
    if (two := with_two_samples(args, kwargs)) and _is_batched(doubled := FlatCall(module, *two, dynamic=True), call):
        yield doubled, "open batch size", [name for name, x in call.signature.tensors.items() if x.shape[:1] == (1,)]
    if call.dynamic_axes:
        yield call, "open sizes", []
    yield FlatCall(module, args, kwargs), "", []


def _is_batched(doubled: FlatCall, single: FlatCall) -> bool:
    """Whether the sample twice gives its result twice. If not, a batch of 1 is special, or that axis is no batch."""
    if any(x.is_meta for x in single.signature.tensors.values()):
        return True  # there are no values to compare, and the file will only show the structure
    ones = run_eagerly(single)
    try:
        pairs = list(zip(run_eagerly(doubled), (torch.cat([x, x]) for x in ones), strict=True))
    except Exception:
        return False
    return all(Tolerance(roundings=4).agree(*pair) for pair in pairs)  # another batch size sums in another order


def _convert(
    call: FlatCall, options: Options, stage: str, doubled: Collection[str] = (), shares_blocks: bool = True
) -> tuple[Any, dict[str, Tensor], list[str]]:
    """The ONNX model, its weights and remarks. It starts over without each axis that the graph is specialized on."""
    from rewriter.onnx.copies import expand_repeats
    from rewriter.onnx.interface import declare_interface
    from rewriter.onnx.translate import translate

    fixed: dict[Axis, str] = {}
    while True:
        captured, block_calls = capture_model(call, shares_blocks)
        _require_open(doubled, [captured.names[x] for x in captured.inputs if symbols_of(value(x).shape[:1])])
        try:
            captured.check_dynamic_axes(captured.module.graph)
            counts = run_counts(captured.module.graph, block_calls)
            plan = _rewrite(captured, options, stage)
            model = translate(captured)
            break
        except SpecializationError as failure:
            if call.dynamic_axes.isdisjoint(failure.causes):
                raise RewriteError("a size that follows from the open ones was taken for fixed") from None
            fixed |= failure.causes
            call.dynamic_axes -= fixed.keys()
    _require_open(doubled, [x.name for x in model.graph.inputs if x.shape and x.shape.is_dynamic(0)])
    weights = captured.weights | expand_repeats(model, captured.weights, block_calls, call.model)

    grid_sizes = call.signature.grid_sizes
    remarks = [*_describe_rewrites(plan, counts), *declare_interface(model, captured, grid_sizes)]
    for (name, axis), cause in fixed.items():
        if name not in grid_sizes:
            remarks.append(f"Axis {axis} of {name} is fixed, since {cause} decides on it.")
    remarks += call.signature.remarks({x.name for x in model.graph.inputs})
    return model, weights, remarks


def _require_open(doubled: Collection[str], with_open_batch: Collection[object]) -> None:
    """A batch that was doubled for the trace must not end up fixed at 2."""
    if any(name not in with_open_batch for name in doubled):
        raise RewriteError("the model's code fixes it")


def _rewrite(captured: CapturedGraph, options: Options, stage: str) -> Plan:
    platform = options.platform_for(captured.tensors.values())
    unit = Unit(captured.module, Plan(), {}, "")
    passes = PassManager(options, platform).passes(Ranking().rank)
    run_passes(unit, [step for step in passes if step.stage <= SNAPSHOTS.index(stage)])
    return unit.plan


def _describe_rewrites(plan: Plan, runs: Mapping[str, int]) -> Iterator[str]:
    def each(sites: Sequence[Any]) -> Iterator[Any]:
        """A site comes once for each copy of its block."""
        return (site for site in sites for _ in range(max((runs.get(name, 1) for name in site.nodes), default=1)))

    if counts := Counter(site.op for site in each(plan.matches)):
        yield f"Rewritten: {', '.join(f'{count} {op}' for op, count in counts.items())}."
    for (op, reason), count in Counter((miss.op, miss.reason) for miss in each(plan.near_misses)).items():
        yield f"Not rewritten: {count} {op}, because {reason}."
