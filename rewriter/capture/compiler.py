"""From one Dynamo graph to something that runs: trace to ATen, run the passes, call the backend."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from rewriter.backends import EAGER, Backend
from rewriter.capture.blame import Recipe
from rewriter.capture.compiled import Compiled, Rewrite, left_out
from rewriter.capture.effects import effects_of
from rewriter.capture.to_aten import to_aten
from rewriter.engine.edit import copy_of
from rewriter.engine.log import Fallback, GraphLog, Lowered, Rewritten
from rewriter.engine.manager import run_passes
from rewriter.engine.prologue import split_prologue
from rewriter.engine.unit import Unit
from rewriter.errors import summary
from rewriter.options import AUTO, Faults, Options
from rewriter.platforms.platform import Platform
from rewriter.torch_internals import adjust_fake_results, enables_gradients, fake_mode, is_transform, pytree

NEEDS_GRADIENTS = Fallback(
    "gradients", "gradients are needed, so the original code runs; call the model under torch.no_grad()"
)
TRANSFORMED = Fallback("gradients", "forward-mode gradients or a transform such as vmap need the original code")
_OWN_GRADIENTS = Fallback("gradients", "the code turns gradients on itself, so the original code runs")


class Origin(NamedTuple):
    """What is known of the region that a graph was captured in."""

    names: Mapping[int, str]
    source: str
    on_trial: bool
    is_repeated: bool


def compile_graph(
    captured: GraphModule, example_inputs: Sequence[Any], options: Options, origin: Origin, faults: Faults
) -> Compiled:
    count = len(example_inputs)

    def original(*inputs: Any) -> Any:
        return captured.forward(*inputs[:count])

    compiled = Compiled(GraphLog(graphs={} if options.keep_graphs else None), original)
    tensors = [x for x in example_inputs if isinstance(x, torch.Tensor)]
    if options.preview and all(x.is_meta for x in tensors) and tensors:
        compiled.captured = _shapes_only(original)
    if obstacle := _need_for_gradients(captured, tensors):
        compiled.give_up(obstacle)
        return compiled
    try:
        platform = options.platform_for(tensors)
        compiled.log.platform = platform.name
        adjust_fake_results(fake_mode([]), platform.fake_result)
        module, compiled.inner = to_aten(captured, example_inputs, origin.names)
        compiled.effects = effects_of(module)
        unit = Unit(module, compiled.log, origin.names, origin.source, origin.is_repeated)
        recipe = Recipe(replace(unit, module=copy_of(module)), options, platform, dict(faults))
        run_passes(unit, options.passes_for(platform, faults))
        unit.log.events += (left_out(*fault) for fault in faults.items())
        if origin.on_trial and not unit.log.changed:
            return compiled
        unit.log.events += _shortfalls(unit.log, options, platform, tensors)
        if not options.preview:
            worth_compiling = not origin.on_trial or unit.log.of(Rewritten)  # a lone linear is not
            backend = options.backend_for(platform, faults) if worth_compiling else EAGER
            unit.log.backend = backend.name if worth_compiling else ""
            lowered = copy_of(unit.module)
            run = _hand_over(unit, compiled.all_inputs(example_inputs), backend)
            compiled.rewrite = Rewrite(run, lowered, recipe, options.checks)
    except Exception as error:
        compiled.give_up(Fallback("compile", f"compiling failed: {summary(error)}"))
    return compiled


def _need_for_gradients(captured: GraphModule, tensors: Sequence[torch.Tensor]) -> Fallback | None:
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return NEEDS_GRADIENTS
    if any(is_transform(node.target) for node in captured.graph.nodes):
        return TRANSFORMED
    if not (torch.is_grad_enabled() or any(map(enables_gradients, captured.graph.nodes))):
        return None
    values = {node: pytree.tree_leaves(node.meta.get("example_value")) for node in captured.graph.nodes}
    given = {id(x) for node in captured.graph.find_nodes(op="placeholder") for x in values[node]}
    made = (x for leaves in values.values() for x in leaves if isinstance(x, torch.Tensor) and id(x) not in given)
    return _OWN_GRADIENTS if any(x.grad_fn is not None for x in made) else None


def _shortfalls(
    log: GraphLog, options: Options, platform: Platform, tensors: Sequence[torch.Tensor]
) -> Iterator[Fallback]:
    """What the platform lacks, and what the user asked for and does not get."""
    yield from (Fallback("platform", reason) for reason in platform.shortfalls(options.target))
    if options.preview:
        return
    if options.platform != AUTO and not any(platform.owns(x.device) for x in tensors):
        for lack in (x for x in platform.capabilities() if x.name == "device" and not x.available):
            yield Fallback("choice", f"the platform {platform.name} was asked for, but {lack.detail}")
    sites = [event for event in log.events if isinstance(event, Lowered)]
    for name in options.kernels.values():
        for reason in {site.declined[name] for site in sites if name in site.unusable & site.declined.keys()}:
            yield Fallback("choice", f"the kernel {name} was asked for, but {reason}")


def _shapes_only(run: Callable[..., Any]) -> Callable[..., Any]:
    """On the meta device like blocks give like results, and working them out again takes seconds."""
    known: dict[tuple[Any, ...], Any] = {}

    def recalled(*inputs: Any) -> Any:
        key = tuple((x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in inputs)
        if key not in known:
            known[key] = run(*inputs)
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, known[key])

    return recalled


def _hand_over(unit: Unit, example_inputs: Sequence[Any], backend: Backend) -> Callable[..., Any]:
    prologue = split_prologue(unit.module)
    if prologue is None:
        whole = backend.compile(unit.module, list(example_inputs))
        return lambda inputs, step: whole(*inputs)
    main = backend.compile(unit.module, prologue.example_inputs(example_inputs))
    return lambda inputs, step: main(*prologue.inputs(inputs, step))
