"""Our backend for Dynamo. It turns a captured graph into ATen's operators, and gives that to the pipeline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from rewriter import pipeline
from rewriter.capture.call import Call, current_call
from rewriter.capture.floats import fix, open_floats
from rewriter.capture.progress import compiling
from rewriter.capture.sharing import SharedGraphs, key_of
from rewriter.capture.to_aten import InnerTensor, to_aten
from rewriter.engine.nodes import value
from rewriter.engine.unit import Unit
from rewriter.errors import RewriteError, summary
from rewriter.measure.blame import Culprit, Faulty
from rewriter.measure.check import Compiled
from rewriter.measure.pace import Outgrown
from rewriter.options import Options
from rewriter.plan.graph import Fallback, Plan
from rewriter.platforms.platform import Platform
from rewriter.torch_internals import dynamo, pytree
from rewriter.torch_internals.dispatch import has_function_override, without_function_overrides
from rewriter.torch_internals.limits import stop_counting
from rewriter.torch_internals.tensors import adjust_fake_results, fake_mode

NEEDS_GRADIENTS = Fallback(
    "gradients", "gradients are needed, so the original code runs; call the model under torch.no_grad()"
)
TRANSFORMED = Fallback("gradients", "forward-mode gradients or a transform such as vmap need the original code")
_OWN_GRADIENTS = Fallback("gradients", "the code turns gradients on itself, so the original code runs")


@dataclass
class Workshop:
    """What the compiles of one class of region, in one model, have in common."""

    options: Options
    shared: SharedGraphs
    faults: dict[Culprit, str] = field(default_factory=dict)


def dynamo_backend() -> Callable[..., Any]:
    """A new one, whose graphs Dynamo keeps apart. It lives as long as the process, so it must not hold the model."""

    def rewriter(captured: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        call, mode = current_call.get(), fake_mode([])
        call.was_traced, plan = True, Plan(branches_on_sizes=dynamo.has_branched_on_sizes(mode))
        stop_counting(captured)
        if any(dynamo.sets_data(node.target) for node in captured.graph.nodes):
            raise RewriteError("it assigns to a tensor's `data`, which a graph cannot do for every tensor")
        dynamo.guard_callable_objects_by_class()
        if not call.in_pieces:
            dynamo.ignore_bases(mode)
            dynamo.drop_guards_on_bases(mode)
        call.made, inner = _compile(captured, example_inputs, call, plan)
        run = partial(run_graph, call.made, inner, call.workshop.options)
        if any(map(has_function_override, example_inputs)):
            run = partial(_without_overrides, run)
        return lambda *inputs: run(*inputs)

    return rewriter


def _compile(
    captured: GraphModule, example_inputs: Sequence[Any], call: Call, plan: Plan
) -> tuple[Compiled, Sequence[InnerTensor]]:
    count, tensors = len(example_inputs), [x for x in example_inputs if isinstance(x, torch.Tensor)]
    options, shared, faults = call.workshop.options, call.workshop.shared, call.workshop.faults

    def forward(*inputs: Any) -> Any:
        return captured.forward(*inputs[:count])

    original = _shapes_only(forward) if options.preview and tensors and all(x.is_meta for x in tensors) else forward
    if not (obstacle := _need_for_gradients(captured, tensors)):
        try:
            platform = options.platform_for(tensors)
            plan.platform = platform.name
            adjust_fake_results(fake_mode([]), platform.fake_result)
            fix(fixed := _floats_that_rules_need(captured, example_inputs, call, platform))
            module, inner = to_aten(captured, example_inputs, names := call.names(), fixed)
            is_repeated, snapshots = call.is_repeated and not call.in_pieces, dict[str, GraphModule]()
            kept = snapshots if options.keep_graphs else None
            unit = Unit(module, plan, names, call.source(), is_repeated, kept, call.is_block)
            fakes = value(unit.graph.find_nodes(op="placeholder"))
            role = is_repeated, call.needs_a_match, call.is_block and options.precision
            key = key_of(unit, id(platform), faults, role, plan.branches_on_sizes)
            if like := shared.find(key, fakes, call.size):
                return like, inner
            call.was_built, inputs = True, [*example_inputs, *(x.of(example_inputs) for x in inner)]
            with compiling(call.title, options.is_for_real):
                graph = pipeline.compile_graph(unit, inputs, original, options, platform, faults, call.needs_a_match)
            shared.add(key, fakes, graph)
            return graph, inner
        except Exception as error:
            obstacle = Fallback("compile", f"compiling failed: {summary(error)}")
    call.was_built = True
    plan.give_up(obstacle)
    return Compiled(plan, original), ()


def _floats_that_rules_need(
    captured: GraphModule, example_inputs: Sequence[Any], call: Call, platform: Platform
) -> list[Node]:
    """Those that must be constants for a match, such as an epsilon."""

    def matches(fixed: list[Node]) -> int:
        module, _ = to_aten(captured, example_inputs, {}, fixed, is_for_good=False)
        return pipeline.count_matches(Unit(module, Plan(), {}, ""), call.workshop.options, platform)

    if not (floats := open_floats(captured)) or matches([]) >= (most := matches(floats)):
        return []
    return [read for read in floats if matches([x for x in floats if x is not read]) < most]


def _need_for_gradients(captured: GraphModule, tensors: Sequence[torch.Tensor]) -> Fallback | None:
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return NEEDS_GRADIENTS
    if any(dynamo.is_transform(node.target) for node in captured.graph.nodes):
        return TRANSFORMED
    if not (torch.is_grad_enabled() or any(map(dynamo.enables_gradients, captured.graph.nodes))):
        return None
    values = {node: pytree.tree_leaves(node.meta.get("example_value")) for node in captured.graph.nodes}
    given = {id(x) for node in captured.graph.find_nodes(op="placeholder") for x in values[node]}
    made = (x for leaves in values.values() for x in leaves if isinstance(x, torch.Tensor) and id(x) not in given)
    return _OWN_GRADIENTS if any(x.grad_fn is not None for x in made) else None


def _shapes_only(run: Callable[..., Any]) -> Callable[..., Any]:
    """On the meta device like blocks give like results, and working them out again takes seconds."""
    known: dict[tuple[Any, ...], Any] = {}

    def recalled(*inputs: Any) -> Any:
        key = tuple((x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in inputs)
        if key not in known:
            known[key] = run(*inputs)
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, known[key])

    return recalled


def _without_overrides(run: Callable[..., Any], *inputs: Any) -> Any:
    with without_function_overrides():
        return run(*inputs)


def run_graph(graph: Compiled, inner: Sequence[InnerTensor], owner: Options | None, *inputs: Any) -> Any:
    call = current_call.get()
    options, given = call.workshop.options, [*inputs, *(x.of(inputs) for x in inner)] if inner else inputs
    if owner and owner is not options:  # once Dynamo may not compile, it takes another model's pieces too
        return graph.captured(*inputs)
    note_run(call, graph, given)
    try:
        if not (call.switchboard and graph.plan.precision):
            return _run(call, graph, *given)
        result, loss = call.switchboard.run(call.path, call.module, graph, given, partial(_run, call, graph))
        call.fallbacks += filter(None, [loss])
        return result
    except Faulty as faulty:
        call.workshop.faults[faulty.culprit] = faulty.fault
        if not call.in_pieces:
            raise
    call.is_outdated = True  # the pieces before this one have run, so the call cannot start again
    return graph.captured(*inputs)


def _run(call: Call, graph: Compiled, *inputs: Any) -> Any:
    if intercept := call.workshop.options.intercept:
        return intercept(call.path, graph, inputs, call.step)
    if call.step and call.step.recording and call.needs_a_match and not graph.plan.changes_anything:
        with call.step.recorded():
            return graph(inputs, None)
    return graph(inputs, call.step)


def note_run(call: Call, graph: Compiled, inputs: Sequence[Any]) -> None:
    """Raises Outgrown if the call can start again with a graph that suits its size."""
    call.graphs.append(graph)
    if call.step and (graph.effects is None or graph.effects.written):
        call.step.forget()
    if graph.pace and call.may_grow and graph.pace.note(call.size, inputs):
        call.has_grown = True
        if not graph.suits(call.size) and not call.in_pieces:
            raise Outgrown
