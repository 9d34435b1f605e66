"""The way through: from one captured graph to what runs in its place, with the Plan of what was decided.

captured ─ normalize ─ recognize ─ fuse ─ lower ─ backend ─ check ─ run
"""

from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

from torch.fx import GraphModule

from rewriter.engine.edit import ORIGIN, copy_of
from rewriter.engine.fuse import fusing
from rewriter.engine.lower import lowering
from rewriter.engine.nodes import value
from rewriter.engine.prologue import split_prologue
from rewriter.engine.recognize import recognizing
from rewriter.engine.rule import Fusion, name_of
from rewriter.engine.sdpa_choice import keeping_sdpa_choices
from rewriter.engine.stages import Pass, Stage, run_pass
from rewriter.engine.unit import Unit
from rewriter.measure.blame import Bisection, Culprit, Faults, left_out, suspects
from rewriter.measure.check import Compiled, Rewrite
from rewriter.measure.effects import effects_of
from rewriter.options import Options
from rewriter.plan.graph import SNAPSHOTS, Plan
from rewriter.platforms.backends import EAGER, Backend
from rewriter.platforms.platform import Platform
from rewriter.torch_internals.tensors import fake_mode, retracing


def compile_graph(
    unit: Unit,
    example_inputs: Sequence[Any],
    original: Callable[..., Any],
    options: Options,
    platform: Platform,
    faults: Faults,
    needs_a_match: bool,
) -> Compiled:
    """`faults` is what earlier checks have caught. A graph that `needs_a_match` and has none is not compiled."""
    plan, captured = unit.plan, unit.copy()
    compiled = Compiled(plan, original, effects_of(unit.module), unit.snapshots)

    run_passes(unit, passes_for(options, platform, faults))
    plan.fallbacks += (left_out(*fault) for fault in faults.items())
    if needs_a_match and not plan.changes_anything:
        return compiled
    plan.fallbacks += options.shortfalls(platform, example_inputs, plan)
    if options.preview:
        return compiled

    backend = EAGER
    if plan.matches or not needs_a_match:  # a lone linear is not worth a compile
        backend = options.backend_for(platform, faults)
        plan.backend = backend.name
    lowered, run = copy_of(unit.module), _hand_over(unit.module, example_inputs, backend)
    compiled.rewrite = Rewrite(
        run, lowered, _bisection(captured, plan, options, platform, dict(faults)), options.checks
    )
    return compiled


def passes_for(options: Options, platform: Platform, faults: Faults = MappingProxyType({})) -> list[Pass]:
    """Without what is disabled or at fault. Each runs in its own stage, and within that stage in this order."""
    rules = [rule for rule in options.enabled_rules if ("rule", name_of(rule)) not in faults]
    kernels = options.kernels_for(platform, faults)
    sound = [step for step in options.enabled_passes(platform) if ("pass", step.name) not in faults]
    return [
        *recognizing([rule for rule in rules if not isinstance(rule, Fusion)]),
        *(step for step in sound if step.stage < Stage.LOWER),
        fusing([rule for rule in rules if isinstance(rule, Fusion)], kernels, options.chosen),
        lowering(kernels, options.chosen),
        *(step for step in sound if step.stage == Stage.LOWER),
        keeping_sdpa_choices,
    ]


def run_passes(unit: Unit, passes: Sequence[Pass]) -> None:
    unit.snapshot(SNAPSHOTS[0])
    for stage in Stage:
        for step in passes:
            if step.stage == stage:
                run_pass(step, unit)
        if stage == Stage.NORMALIZE:  # sites are named by the nodes of this graph
            for node in unit.graph.nodes:
                node.meta[ORIGIN] = node.name
        unit.snapshot(SNAPSHOTS[stage])
    unit.module.recompile()


def _hand_over(module: GraphModule, example_inputs: Sequence[Any], backend: Backend) -> Callable[..., Any]:
    prologue = split_prologue(module)
    if prologue is None:
        whole = backend.compile(module, list(example_inputs))
        return lambda inputs, step: whole(*inputs)
    main = backend.compile(module, prologue.example_inputs(example_inputs))
    return lambda inputs, step: main(*prologue.inputs(inputs, step))


def _bisection(captured: Unit, plan: Plan, options: Options, platform: Platform, faults: Faults) -> Bisection:
    """If the first call fails its check, the graph is rewritten again with parts left out, to find the culprit."""

    def without(culprits: Sequence[Culprit]) -> GraphModule:
        unit, all_faults = captured.copy(), {**faults, **dict.fromkeys(culprits, "it is under suspicion")}
        with retracing(fake_mode(value(unit.graph.find_nodes(op="placeholder")))):
            run_passes(unit, passes_for(options, platform, all_faults))
        return unit.module

    parts = options.enabled_passes(platform), options.enabled_rules, options.kernels_for(platform)
    return Bisection(suspects(plan, *parts), without, faults)
