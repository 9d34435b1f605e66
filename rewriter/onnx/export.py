"""Writes the whole model as one graph, in which each op is one node."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from rewriter._torch.tensors import formula
from rewriter.compiler.manager import PassManager
from rewriter.errors import RewriteError, summary
from rewriter.frontend.progress import log
from rewriter.ir.nodes import value
from rewriter.ir.passes import run_passes
from rewriter.ir.unit import Unit
from rewriter.numerics.tolerance import FLOOR, error
from rewriter.onnx.capture import FlatCall, Program, TakenForFixed, capture_call, real_results
from rewriter.onnx.repeats import marked_call
from rewriter.onnx.sizes import Axis, with_two_samples
from rewriter.options import Options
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

    failures: list[str] = []
    for attempt in _attempts(module, args, kwargs):
        try:
            model, program, remarks = _translated(attempt, options, stage)
            break
        except Exception as failure:
            if attempt.is_last:
                raise
            log.info("exporting with %s failed: %s", attempt.aim, summary(failure))
            failures += [f"The export has no {attempt.aim}, because {summary(failure)}."] * bool(attempt.aim)
    return [*remarks, *failures, *save(model, program.weights | program.copied, path, EXTERNAL_DATA_BYTES)]


class _Attempt(NamedTuple):
    call: FlatCall
    aim: str  # what the next one gives up
    shares_blocks: bool = True
    is_last: bool = False
    doubled: Collection[str] = ()  # the inputs whose first axis was 1, and so has to come out open


def _attempts(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[_Attempt]:
    call = FlatCall(module, args, kwargs, is_open=True)
    if (two := with_two_samples(args, kwargs)) and _repeats_the_sample(doubled := FlatCall(module, *two, True), call):
        ones = [name for name, x in call.given.tensors.items() if x.shape[:1] == (1,)]
        yield _Attempt(doubled, "open batch size", doubled=ones)
    if call.axes:
        yield _Attempt(call, "open sizes")
    yield _Attempt(FlatCall(module, args, kwargs), "")
    yield _Attempt(FlatCall(module, args, kwargs), "", shares_blocks=False, is_last=True)


def _repeats_the_sample(doubled: FlatCall, single: FlatCall) -> bool:
    """If not, the model treats a batch of 1 in a way of its own, or that axis is no batch."""
    if any(x.is_meta for x in single.given.tensors.values()):
        return True  # there are no values to compare, and the file will only show the structure
    ones = real_results(single)
    try:
        pairs = list(zip(real_results(doubled), (torch.cat([x, x]) for x in ones), strict=True))
    except Exception:
        return False
    return all(a.shape == b.shape and error(a, b) <= _roundings(b) for a, b in pairs)


def _roundings(x: torch.Tensor) -> float:
    return max(FLOOR, 4 * torch.finfo(x.dtype).eps) if x.is_floating_point() else 0


def _translated(attempt: _Attempt, options: Options, stage: str) -> tuple[Any, Program, list[str]]:
    from rewriter.onnx.copies import expand_repeats
    from rewriter.onnx.signature import declare
    from rewriter.onnx.translate import translate

    call, fixed = attempt.call, dict[Axis, str]()

    def require_open(sizes: Mapping[str, Any]) -> None:
        if any(formula(size).isdecimal() for name, size in sizes.items() if name in attempt.doubled):
            raise RewriteError("the model's code fixes it")

    while True:
        program = capture_call(call, attempt.shares_blocks)
        require_open({program.names[node]: value(node).size(0) for node in program.inputs if value(node).dim()})
        try:
            program.require_sound_sizes()
            times, plan = _times_run(program), _rewrite(program, options, stage)
            expand_repeats(model := translate(program), program)
            program.require_sound_sizes()
            break
        except TakenForFixed as taken:
            if call.axes.isdisjoint(taken.args[0]):
                raise RewriteError("a size that follows from the open ones was taken for fixed") from None
            fixed |= taken.args[0]
            call.axes -= fixed.keys()
    require_open({program.names[node]: value(node).size(0) for node in program.inputs if value(node).dim()})
    require_open({str(item.name): item.shape[0] for item in model.graph.inputs if item.shape})
    fixed = {axis: place for axis, place in fixed.items() if axis[0] not in call.given.numbers}
    remarks = [*_rewrites(plan, times), *declare(model, program, call.given.numbers)]
    remarks += [
        f"Axis {axis} of {name} is fixed, since {place} decides on it." for (name, axis), place in fixed.items()
    ]
    grids = {str(item.name).rpartition("_")[0] for item in model.graph.inputs if item.name in call.given.numbers}
    return model, program, [*remarks, *call.remarks(grids)]


def _times_run(program: Program) -> dict[str, int]:
    """For the nodes of each block that others repeat, by name."""
    spans: dict[int, list[int]] = {}
    for position, node in enumerate(nodes := list(program.module.graph.nodes)):
        if (call := marked_call(node)) is not None:
            spans.setdefault(call, []).append(position)
    return {
        node.name: 1 + len(program.calls[call].repeats)
        for call, positions in spans.items()
        for node in nodes[positions[0] : positions[-1]]
    }


def _rewrite(program: Program, options: Options, stage: str) -> Plan:
    platform = options.platform_for(program.tensors.values())
    unit = Unit(program.module, Plan(), {}, "")
    run_passes(unit, [step for step in PassManager(options, platform).passes() if step.stage <= SNAPSHOTS.index(stage)])
    return unit.plan


def _rewrites(plan: Plan, times: Mapping[str, int]) -> Iterator[str]:
    def each(sites: Sequence[Any]) -> Iterator[Any]:
        return (site for site in sites for _ in range(max((times.get(name, 1) for name in site.nodes), default=1)))

    if counts := Counter(site.op for site in each(plan.matches)):
        yield f"Rewritten: {', '.join(f'{count} {op}' for op, count in counts.items())}."
    for (op, reason), count in Counter((miss.op, miss.reason) for miss in each(plan.near_misses)).items():
        yield f"Not rewritten: {count} {op}, because {reason}."
