"""The way through: from one captured graph to what runs in its place, with the Plan of what was decided.

captured ─ normalize ─ recognize ─ fuse ─ tune ─ lower ─ backend ─ check ─ run
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

from torch.fx import GraphModule

from rewriter._torch.tensors import fake_mode, hiding_floats, retracing
from rewriter.compiler.fuse import fusing
from rewriter.compiler.lower import Offer, Rank, lowering
from rewriter.compiler.recognize import recognizing
from rewriter.compiler.tuner import Autotuner, Tuner
from rewriter.ir.edit import ORIGIN, copy_of
from rewriter.ir.effects import effects_of
from rewriter.ir.kernel import Kernel
from rewriter.ir.nodes import value
from rewriter.ir.passes import Pass, Stage, run_pass
from rewriter.ir.prologue import Program, split_prologue
from rewriter.ir.rule import Fusion, Rule, name_of
from rewriter.ir.sdpa_choice import keeping_sdpa_choices
from rewriter.ir.unit import Unit
from rewriter.lossy.rewrite import in_eight_bits
from rewriter.numerics.bisection import Bisection, Culprit, Faults, left_out, suspects
from rewriter.numerics.check import Compiled, Rewrite
from rewriter.ops.op import Op
from rewriter.options import AUTO, Options
from rewriter.plan.fallback import Fallback, Kind
from rewriter.plan.graph import SNAPSHOTS, Plan
from rewriter.platforms.backends import EAGER, INDUCTOR, Backend, Reporting
from rewriter.platforms.platform import Platform
from rewriter.timing.race import device_of
from rewriter.timing.tuned_range import TunedRange


def compile_graph(
    unit: Unit,
    example_inputs: Sequence[Any],
    original: Callable[..., Any],
    options: Options,
    platform: Platform,
    faults: Faults,
) -> Compiled:
    """`faults` is what earlier checks have caught. Only a block is compiled if it has nothing to rewrite."""
    plan, captured = unit.plan, unit.copy()
    compiled = Compiled(plan, original, effects_of(unit.module), unit.snapshots)

    before, after = _around_lowering(options, platform, faults)
    run_passes(unit, before, until=Stage.FUSE)
    bench = _bench(unit.copy(), captured, options, platform, faults)
    tuner = bench.tune(example_inputs) if bench.is_worth_timing() else Tuner()
    lower = partial(_lowering, options, dict(faults), platform=platform)
    run_passes(unit, [*before, *lower(bench.kernels, tuner.rank), *after], since=Stage.LOWER)

    plan.fallbacks += (left_out(*fault) for fault in faults.items())
    if not unit.is_block and not plan.changes_anything:
        return compiled
    if tuner.has_failed and any(tuner.why_untimed in why for site in plan.sites for why in site.declined.values()):
        plan.fallbacks.append(Fallback(Kind.TUNING, f"kernels that must win a race are not used: {tuner.why_untimed}"))
    plan.fallbacks += options.shortfalls(platform, example_inputs, plan)
    if options.preview:
        return compiled

    backend = EAGER
    if plan.matches or unit.is_block:  # a lone linear is not worth a compile
        backend = options.backend_for(platform, faults)
        plan.backend = backend.name
    lowered, run = copy_of(unit.module), _hand_over(unit.module, example_inputs, backend)
    if isinstance(run.main, Reporting):
        run.main.fallbacks = plan.fallbacks

    bisection = _bisection(captured, plan, options, platform, dict(faults), tuner)
    compiled.rewrite = Rewrite(run, lowered, bisection, options.checks)
    compiled.pace = _pace(bench, plan, lowered, options, lower)
    return compiled


def count_matches(unit: Unit, options: Options, platform: Platform) -> int:
    run_passes(unit, _around_lowering(options, platform, {})[0], until=Stage.RECOGNIZE)
    return len(unit.plan.matches)


def with_extensions(unit: Unit, options: Options, platform: Platform) -> Iterator[Unit]:
    """Copies of the graph that show all that others' rules, passes, ops and kernels would make of it, at any size.

    There are none if only our own code has a hand in it.
    """
    theirs = () if _is_ours(type(platform)) else platform.kernels(options.target)
    foreign = [kernel for kernel in (*options.added_kernels(platform), *theirs) if kernel.name not in options.disable]
    called = [op for node in unit.graph.nodes if (op := Op.of(node))]
    if not foreign and all(map(_is_ours, [type(platform), *map(type, options.enabled_rules), *called])):
        return
    before, after = _around_lowering(options, platform, {})
    run_passes(fused := unit.copy(), before, until=Stage.FUSE)
    yield fused
    for kernels in ([], *([kernel.chosen()] for kernel in foreign)):
        passes = [*before, *_lowering(options, {}, kernels, lambda site, operands, kernels: list(kernels)), *after]
        run_passes(copy := fused.copy(), passes, since=Stage.LOWER)
        yield copy


def _is_ours(thing: Any) -> bool:
    return thing.__module__.partition(".")[0] in ("rewriter", "passes")


def passes_for(
    options: Options, platform: Platform, faults: Faults = MappingProxyType({}), tuner: Tuner | None = None
) -> list[Pass]:
    """Without what is disabled or at fault. Each runs in its own stage, and within that stage in this order."""
    before, after = _around_lowering(options, platform, faults)
    kernels = options.kernels_for(platform, faults)
    return [*before, *_lowering(options, faults, kernels, (tuner or Tuner()).rank, platform), *after]


def _around_lowering(options: Options, platform: Platform, faults: Faults) -> tuple[list[Pass], list[Pass]]:
    rules = [rule for rule in _sound_rules(options, faults) if not isinstance(rule, Fusion)]
    passes = [step for step in options.enabled_passes(platform) if (Kind.PASS, step.name) not in faults]
    return (
        [*recognizing(rules), *(step for step in passes if step.stage < Stage.LOWER)],
        [*(step for step in passes if step.stage == Stage.LOWER), keeping_sdpa_choices],
    )


def _lowering(
    options: Options, faults: Faults, kernels: Sequence[Kernel], rank: Rank, platform: Platform | None = None
) -> list[Pass]:
    """Without a platform, it leaves the precision alone: kernels are timed and judged in high precision."""
    offer, first = Offer(kernels, options.chosen, rank), []
    if platform and options.precision and (Kind.KERNEL, options.precision) not in faults:
        first.append(in_eight_bits(options.precision, offer, options.multipliers_for(platform)[0].joins_norms))
    fusions = [rule for rule in _sound_rules(options, faults) if isinstance(rule, Fusion)]
    return [*first, fusing(fusions, offer), lowering(offer)]


def _sound_rules(options: Options, faults: Faults) -> list[Rule]:
    return [rule for rule in options.enabled_rules if (Kind.RULE, name_of(rule)) not in faults]


def run_passes(unit: Unit, passes: Sequence[Pass], since: Stage = Stage.NORMALIZE, until: Stage = Stage.LOWER) -> None:
    if since == Stage.NORMALIZE:
        unit.snapshot(SNAPSHOTS[0])
    for stage in list(Stage)[since - 1 : until]:
        for step in passes:
            if step.stage == stage:
                run_pass(step, unit)
        if stage == Stage.NORMALIZE:  # sites are named by the nodes of this graph
            for node in unit.graph.nodes:
                node.meta[ORIGIN] = node.name
        unit.snapshot(SNAPSHOTS[stage])
    unit.module.recompile()


def _bench(graph: Unit, captured: Unit, options: Options, platform: Platform, faults: Faults) -> Autotuner:
    def lower(kernels: Sequence[Kernel], unit: Unit, rank: Rank) -> None:
        run_passes(unit, _lowering(options, known, kernels, rank), since=Stage.LOWER)

    known, kernels = dict(faults), options.kernels_for(platform, faults)
    is_here = platform.owns(device_of(value(graph.graph.find_nodes(op="placeholder"))))  # not so in some previews
    backend = options.backend_for(platform, faults) if is_here else EAGER
    fingerprint = platform.name, platform.fingerprint(options.target), sorted(options.disable)
    fuse = INDUCTOR.compile if backend.name.startswith(INDUCTOR.name) else None
    return Autotuner(graph, captured, kernels, options.chosen, lower, fuse, platform.fake_result, fingerprint)


def _pace(
    bench: Autotuner, plan: Plan, lowered: GraphModule, options: Options, passes: Callable[..., list[Pass]]
) -> TunedRange:
    def lower(kernels: Sequence[Kernel], unit: Unit, rank: Rank) -> None:
        run_passes(unit, passes(kernels, rank), since=Stage.LOWER)

    may_run_again = not effects_of(lowered).unrepeatable
    may_run_again &= options.checks or not effects_of(bench.captured.module).may_hide_state
    choose_again = None if callable(options.backend) else partial(bench.would_choose_otherwise, plan, lower)
    is_left_to_us = options.backend == AUTO and not options.kernels and not plan.precision
    return TunedRange(choose_again, may_give_way=is_left_to_us and may_run_again)


def _hand_over(module: GraphModule, example_inputs: Sequence[Any], backend: Backend) -> Program:
    prologue = split_prologue(module)
    inputs = prologue.example_inputs(example_inputs) if prologue else list(example_inputs)
    with hiding_floats(fake_mode([])):
        return Program(prologue and replace(prologue, examples=()), backend.compile(module, inputs))


def _bisection(
    captured: Unit, plan: Plan, options: Options, platform: Platform, faults: Faults, tuner: Tuner
) -> Bisection:
    """If the first call fails its check, the graph is rewritten again with parts left out, to find the culprit."""

    def without(culprits: Sequence[Culprit]) -> GraphModule:
        unit, all_faults = captured.copy(), {**faults, **dict.fromkeys(culprits, "it is under suspicion")}
        with retracing(fake_mode(value(unit.graph.find_nodes(op="placeholder")))), platform.while_tracing():
            run_passes(unit, passes_for(options, platform, all_faults, tuner))
        return unit.module

    parts = options.enabled_passes(platform), options.enabled_rules, options.kernels_for(platform)
    return Bisection(suspects(plan, *parts), without, faults)
