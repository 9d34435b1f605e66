"""The way through: from one captured graph to what runs in its place, with the Plan of what was decided.

captured ─ normalize ─ recognize ─ fuse ─ tune ─ lower ─ backend ─ check ─ run
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch.fx import GraphModule

from rewriter import ops
from rewriter._torch.tensors import fake_mode, hiding_floats, retracing
from rewriter.compiler.manager import PassManager
from rewriter.compiler.tuner import Autotuner, Ranking
from rewriter.ir.boundary import split_boundary
from rewriter.ir.edit import copy_of
from rewriter.ir.effects import effects_of
from rewriter.ir.nodes import value
from rewriter.ir.passes import Stage, run_passes
from rewriter.ir.prologue import Program, split_prologue
from rewriter.ir.unit import Unit
from rewriter.numerics.bisection import Bisection, Culprit, left_out, suspects
from rewriter.numerics.check import Compiled, Rewrite
from rewriter.ops.op import Op
from rewriter.plan.fallback import Fallback, Kind, Reporting
from rewriter.plan.graph import PLAIN, Plan
from rewriter.platforms.backends import EAGER, Backend
from rewriter.timing.tuned_range import TunedRange


def compile_graph(
    unit: Unit, example_inputs: Sequence[Any], original: Callable[..., Any], manager: PassManager
) -> Compiled:
    """Only a block is compiled if it has nothing to rewrite."""
    options, platform, plan, captured = manager.options, manager.platform, unit.plan, unit.copy()
    run_passes(unit, manager.passes(), until=Stage.FUSE)
    effects = effects_of(captured.module).including(effects_of(unit.module))
    compiled = Compiled(plan, original, effects, unit.snapshots)

    tuner = Autotuner(unit.copy(), unit.copy() if plan.split else captured, manager)
    ranking = tuner.tune(example_inputs) if tuner.is_worth_timing() else Ranking()
    run_passes(unit, manager.passes(ranking.rank), since=Stage.LOWER)
    if manager.edits_kernels:
        compiled.effects = effects.including(effects_of(unit.module))
    plan.fallbacks += (left_out(*fault) for fault in manager.faults.items())
    if not unit.is_block and not plan.changes_anything:
        return compiled
    if ranking.has_failed and any(ranking.why_untimed in why for x in plan.sites for why in x.declined.values()):
        reason = f"kernels that must win a race are not used: {ranking.why_untimed}"
        plan.fallbacks.append(Fallback(Kind.TUNING, reason))
    plan.fallbacks += options.shortfalls(platform, example_inputs, plan)
    if options.preview:
        return compiled

    if options.may_give_way and _is_as_written(plan) and (why := tuner.why_not_to_compile(example_inputs, effects)):
        compiled.tuned_range = TunedRange(None, may_give_way=False)
        compiled.give_way(Fallback(Kind.NO_GAIN, why))
        return compiled

    backend = EAGER
    if plan.matches or unit.is_block or options.passes:  # a lone linear is not worth a compile
        backend = options.backend_for(platform, manager.faults)
        plan.backend = backend.name
    lowered, run = copy_of(unit.module), _hand_over(unit.module, example_inputs, backend)
    if isinstance(run.main, Reporting):
        run.main.fallbacks = plan.fallbacks
    compiled.rewrite = Rewrite(run, lowered, _bisection(captured, plan, manager, ranking), options.checks)

    may_run_again = compiled.may_be_timed and not effects_of(lowered).unrepeatable
    choose_again = None if callable(options.backend) else partial(tuner.would_choose_otherwise, plan)
    compiled.tuned_range = TunedRange(choose_again, may_give_way=options.may_give_way and may_run_again)
    return compiled


def _is_as_written(plan: Plan) -> bool:
    """Whether only the backend could make it faster. The plain form of attention is the SDPA that it was."""
    is_plain = all(site.kernel == PLAIN and not site.inner_kernels for site in plan.sites)
    return is_plain and all(site.op == ops.attention.name for site in plan.matches)


def _hand_over(module: GraphModule, example_inputs: Sequence[Any], backend: Backend) -> Program:
    given = dict(zip(module.graph.find_nodes(op="placeholder"), example_inputs, strict=True))
    boundary, prologue = split_boundary(module), split_prologue(module)
    inputs = [given.get(node, value(node)) for node in module.graph.find_nodes(op="placeholder")]
    with hiding_floats(fake_mode([])):
        return Program(prologue, backend.compile(module, inputs), boundary)


def _bisection(captured: Unit, plan: Plan, manager: PassManager, ranking: Ranking) -> Bisection:
    """If the first call fails its check, the graph is rewritten again with parts left out, to find the culprit."""

    def without(culprits: Sequence[Culprit]) -> GraphModule:
        unit = captured.copy()
        with retracing(fake_mode(value(unit.graph.find_nodes(op="placeholder")))), manager.platform.while_tracing():
            run_passes(unit, manager.without(culprits).passes(ranking.rank))
        return unit.module

    return Bisection(suspects(plan, manager.graph_passes, manager.rules, manager.kernels), without, manager.faults)


def count_matches(unit: Unit, manager: PassManager) -> int:
    run_passes(unit, manager.passes(), until=Stage.RECOGNIZE)
    return len(unit.plan.matches)


def with_extensions(unit: Unit, manager: PassManager) -> Iterator[Unit]:
    """Copies of the graph that show all that others' rules, passes, ops and kernels would make of it, at any size.

    There are none if only our own code has a hand in it.
    """
    options, platform = manager.options, manager.platform
    are_ours = _is_ours(type(platform)) and not manager.edits_kernels
    kernels = [*options.added_kernels(platform), *(() if are_ours else platform.kernels(options.target))]
    kernels = [kernel for kernel in kernels if kernel.name not in options.disable]
    called = [op for node in unit.graph.nodes if (op := Op.of(node))]
    if not (kernels or options.passes) and all(map(_is_ours, [type(platform), *map(type, manager.rules), *called])):
        return
    run_passes(fused := unit.copy(), manager.passes(), until=Stage.FUSE)
    yield fused
    in_high_precision = manager.without([Culprit(Kind.KERNEL, options.precision or "")])
    variants = [in_high_precision.passes(kernels=alone) for alone in ([], *([x.chosen()] for x in kernels))]
    if manager.edits_kernels:
        variants.append(manager.passes())
    for passes in variants:
        run_passes(copy := fused.copy(), passes, since=Stage.LOWER)
        yield copy


def _is_ours(thing: Any) -> bool:
    return thing.__module__.partition(".")[0] in ("rewriter", "passes")
