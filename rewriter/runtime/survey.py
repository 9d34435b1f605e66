"""Gathers the Plans of a model's regions as they are now, and notes the parts of the model that no region runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import nn

import rewriter
from rewriter.frontend.glue import Recording
from rewriter.frontend.split import BLOCK, CALLER, LEFT, split
from rewriter.options import Options
from rewriter.plan.calls import Calls
from rewriter.plan.fallback import Fallback, Kind
from rewriter.plan.model import ModelPlan, Part
from rewriter.plan.precision import LinearPrecision
from rewriter.platforms.registry import platform_named
from rewriter.runtime.region import Region
from rewriter.runtime.stand_in import stand_ins

_CALLS_BLOCKS = Fallback(Kind.GLUE, "its own code, between the blocks, stays Python")


def survey(
    model: nn.Module,
    options: Options,
    regions: Sequence[Region],
    callers: Mapping[str, Recording],
) -> ModelPlan:
    present = {id(module) for module in model.modules()}
    reached = [region for region in regions if id(region.module) in present and _is_reached(region)]
    for region in reached:
        region.drop_outdated_runs()
    names = [graph.platform for region in reached for run in region.history.current for graph in run if graph.platform]
    platform = platform_named(names[-1]) if names else options.platform_for(model.parameters())
    machine = platform.machine(options.target)
    versions = {"rewriter": rewriter.__version__, "torch": str(torch.__version__), **machine.versions}
    parts = [
        *(Part(path, searched=[x.search(options)], untouched=_CALLS_BLOCKS) for path, x in callers.items()),
        *map(_part, reached),
        *_strays(split(model, options.regions) if callers or not regions else [("", model, BLOCK)], regions, reached),
    ]
    name, assumptions = type(model).__name__, list(machine.assumptions)
    precision = list(_precision(model, reached))
    plan = ModelPlan(name, platform.name, machine.chip, versions, assumptions, parts, precision, None, machine.hardware)
    counters = {region.shared.counters for region in regions if options.is_for_real}
    return replace(plan, calls=sum((each.read() for each in counters), Calls()))


def _precision(model: nn.Module, regions: Sequence[Region]) -> Iterator[LinearPrecision]:
    """What was measured in each block takes the place of what its graph foresaw."""
    measured = {
        switches: switches.records(model) for switches in {region.shared.switches for region in regions} if switches
    }
    for region in regions:
        prefix = region.path and f"{region.path}."
        graphs = [graph for run in region.history.current[-1:] for graph in run]
        foreseen = (replace(x, kernel="", declined={}) if x.reason else x for graph in graphs for x in graph.precision)
        records = {prefix + x.module: x for x in foreseen}
        if records and (switches := region.shared.switches):
            records |= {module: x for module, x in measured[switches].items() if module.startswith(prefix)}
        yield from (replace(record, module=module) for module, record in records.items())


def _is_reached(region: Region) -> bool:
    """Whether a call of its module gets to it. Something else in its `forward` counts once it has passed a call on."""
    wrapper = vars(region.module).get("forward")
    has_passed_on = wrapper is not None and wrapper is region.history.caller
    return not region.installed or any(region in (x, x.wrapped) for x in stand_ins(region.module)) or has_passed_on


def _part(region: Region) -> Part:
    history = region.history
    latest = history.current[-1] if history.current else ()
    has_given_up = bool(latest) and all(graph.has_given_up for graph in latest)
    return Part(
        path="" if region.is_lone else region.path,
        is_block=region.is_block,
        runs=list(history.current),
        searched=[recording.search(region.shared.options) for recording in history.current_recordings],
        fallbacks=list(history.fallbacks),
        has_fallen_back=not region.matchless and (history.ran_as_written or has_given_up),
        untouched=_why_untouched(region),
        compiles=[] if region.shared.options.preview else list(history.compiles),
    )


def _why_untouched(region: Region) -> Fallback | None:
    history = region.history
    if region.matchless:
        return Fallback(Kind.NO_MATCH, "; ".join(filter(None, ["it holds no match", history.remark])))
    if history.fallbacks or any(history.runs):
        return None
    if history.runs:
        return Fallback(Kind.NO_GRAPH, "Dynamo captured nothing in it, or is turned off")
    return Fallback(Kind.NOT_CALLED, "it has not been called as it is now")


def _strays(
    parts: Sequence[tuple[str, nn.Module, str]], regions: Sequence[Region], reached: Sequence[Region]
) -> Iterator[Part]:
    """Each part of the model that no region runs any more, or yet."""
    known, running = ({id(region.module) for region in some} for some in (regions, reached))
    for path, module, role in parts:
        if role == CALLER or any(id(inner) in running for inner in module.modules()):
            continue
        change = "its `forward` was replaced" if id(module) in known else "it was put into the model"
        why = Fallback(Kind.REPLACED, f"{change} after `optimize`, so it runs as written; call `optimize` again")
        if role == LEFT:
            yield Part(path, untouched=Fallback(Kind.NOT_CHOSEN, "it is not among the `regions` that were asked for"))
        elif id(module) not in known and stand_ins(module):
            yield Part(path, untouched=Fallback(Kind.SEPARATE, "it is optimized on its own, and has its own report"))
        elif role == BLOCK:
            yield Part(path, is_block=True, fallbacks=[why], has_fallen_back=True)
        else:
            yield Part(path, untouched=why)
