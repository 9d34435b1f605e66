"""Our backend for Dynamo. It turns a captured graph into ATen's operators, and gives that to the pipeline."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from rewriter import pipeline
from rewriter.capture.call import Call, current_call
from rewriter.capture.to_aten import InnerTensor, to_aten
from rewriter.engine.unit import Unit
from rewriter.errors import RewriteError, summary
from rewriter.measure.blame import Culprit, Faults, Faulty
from rewriter.measure.check import Compiled
from rewriter.measure.pace import Outgrown
from rewriter.options import Options
from rewriter.plan.graph import Fallback, Plan
from rewriter.torch_internals import dynamo, pytree
from rewriter.torch_internals.dispatch import has_function_override, without_function_overrides
from rewriter.torch_internals.limits import stop_counting
from rewriter.torch_internals.tensors import adjust_fake_results, fake_mode

NEEDS_GRADIENTS = Fallback(
    "gradients", "gradients are needed, so the original code runs; call the model under torch.no_grad()"
)
TRANSFORMED = Fallback("gradients", "forward-mode gradients or a transform such as vmap need the original code")
_OWN_GRADIENTS = Fallback("gradients", "the code turns gradients on itself, so the original code runs")


def dynamo_backend(options: Options, faults: dict[Culprit, str]) -> Callable[..., Any]:
    # Dynamo keeps backends for the life of the process, so this one must not hold the model.
    def rewriter(captured: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        call, mode = current_call.get(), fake_mode([])
        call.compiled, plan = True, Plan(branches_on_sizes=dynamo.has_branched_on_sizes(mode))
        stop_counting(captured)
        if any(dynamo.sets_data(node.target) for node in captured.graph.nodes):
            raise RewriteError("it assigns to a tensor's `data`, which a graph cannot do for every tensor")
        dynamo.guard_callable_objects_by_class()
        if not call.in_pieces:
            dynamo.ignore_bases(mode)
            dynamo.drop_guards_on_bases(mode)
        run = partial(_run, *_compile(captured, example_inputs, call, plan, options, faults), options, faults)
        if any(map(has_function_override, example_inputs)):
            run = partial(_without_overrides, run)
        return lambda *inputs: run(*inputs)

    return rewriter


def _compile(
    captured: GraphModule, example_inputs: Sequence[Any], call: Call, plan: Plan, options: Options, faults: Faults
) -> tuple[Compiled, Sequence[InnerTensor]]:
    count, tensors = len(example_inputs), [x for x in example_inputs if isinstance(x, torch.Tensor)]

    def forward(*inputs: Any) -> Any:
        return captured.forward(*inputs[:count])

    original = _shapes_only(forward) if options.preview and tensors and all(x.is_meta for x in tensors) else forward
    if not (obstacle := _need_for_gradients(captured, tensors)):
        try:
            platform, names = options.platform_for(tensors), call.names()
            plan.platform = platform.name
            adjust_fake_results(fake_mode([]), platform.fake_result)
            module, inner = to_aten(captured, example_inputs, names)
            is_repeated, snapshots = call.is_repeated and not call.in_pieces, dict[str, GraphModule]()
            unit = Unit(module, plan, names, call.source(), is_repeated, snapshots if options.keep_graphs else None)
            inputs = [*example_inputs, *(x.of(example_inputs) for x in inner)]
            return pipeline.compile_graph(unit, inputs, original, options, platform, faults, call.needs_a_match), inner
        except Exception as error:
            obstacle = Fallback("compile", f"compiling failed: {summary(error)}")
    plan.give_up(obstacle)
    return Compiled(plan, original), ()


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


def _run(
    graph: Compiled, inner: Sequence[InnerTensor], options: Options, faults: dict[Culprit, str], *inputs: Any
) -> Any:
    call, given = current_call.get(), [*inputs, *(x.of(inputs) for x in inner)]
    call.graphs.append(graph.plan)
    if call.step and (graph.effects is None or graph.effects.written):
        call.step.forget()
    try:
        if graph.pace:
            graph.pace.note(call.size, given)
    except Outgrown as outgrown:
        if not call.in_pieces:
            raise
        call.outgrown = outgrown  # the pieces before this one have run, so it is for the next call
    try:
        if options.intercept:
            return options.intercept(call.path, graph, given, call.step)
        return graph(given, call.step)
    except Faulty as faulty:
        faults[faulty.culprit] = faulty.fault
        if not call.in_pieces:
            raise
    call.is_outdated = True  # the pieces before this one have run, so the call cannot start again
    return graph.captured(*inputs)
