"""From one Dynamo graph to something that runs: trace to ATen, run the passes, call the backend."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from rewriter.backends import EAGER, Backend
from rewriter.capture.to_aten import InnerTensor, to_aten
from rewriter.engine.effects import Memory
from rewriter.engine.log import Fallback, GraphLog, Lowered, Rewritten
from rewriter.engine.manager import run_passes
from rewriter.engine.prologue import split_prologue
from rewriter.engine.unit import Unit
from rewriter.errors import summary
from rewriter.options import Options
from rewriter.torch_internals import pytree

NEEDS_GRADIENTS = Fallback(
    "gradients", "gradients are needed, so the original code runs; call the model under torch.no_grad()"
)


@dataclass
class Compiled:
    """Runs the rewritten graph, or the captured one once the rewritten one has failed."""

    log: GraphLog
    captured: Callable[..., Any]
    rewritten: Callable[[Sequence[Any], int], Any] | None = None
    can_retry: bool = False
    inner: Sequence[InnerTensor] = ()

    def all_inputs(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """What every form of the graph takes."""
        return [*inputs, *(x.of(inputs) for x in self.inner)]

    def __call__(self, inputs: Sequence[Any], caller: int) -> Any:
        if self.rewritten is None:
            return self.captured(*inputs)
        try:
            return self.rewritten(inputs, caller)
        except Exception as error:
            if not self.can_retry or isinstance(error, torch.OutOfMemoryError):
                raise
            failure = error
        outputs = self.captured(*inputs)  # if the inputs are at fault, this raises the model's own error
        self.give_up(Fallback("compile", f"the compiled graph failed to run: {summary(failure)}"))
        return outputs

    def give_up(self, fallback: Fallback) -> None:
        self.rewritten = None
        self.log.events[:] = [event for event in self.log.events if not isinstance(event, Lowered)]
        self.log.events.append(fallback)


def compile_graph(
    captured: GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    names: Mapping[int, str],
    default_source: str,
    *,
    on_trial: bool,
) -> Compiled:
    count = len(example_inputs)

    def original(*inputs: Any) -> Any:
        return captured.forward(*inputs[:count])

    compiled = Compiled(GraphLog(graphs={} if options.keep_graphs else None), original)
    tensors = [x for x in example_inputs if isinstance(x, torch.Tensor)]
    if options.preview and all(x.is_meta for x in tensors) and tensors:
        compiled.captured = _shapes_only(original)
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        compiled.give_up(NEEDS_GRADIENTS)
        return compiled
    try:
        platform = options.platform_for(tensors)
        compiled.log.platform = platform.name
        module, compiled.inner = to_aten(captured, example_inputs, names)
        unit = Unit(module, compiled.log, names, default_source)
        run_passes(unit, options.passes_for(platform))
        if on_trial and not unit.log.changed:
            return compiled
        unit.log.events += (Fallback("platform", reason) for reason in platform.shortfalls(options.target))
        compiled.can_retry = not Memory(unit.graph).writes_to(unit.graph.find_nodes(op="placeholder"))
        if not options.preview:
            worth_compiling = not on_trial or unit.log.of(Rewritten)  # a lone linear is not
            backend = options.backend_for(platform) if worth_compiling else EAGER
            unit.log.backend = backend.name if worth_compiling else ""
            compiled.rewritten = _hand_over(unit, compiled.all_inputs(example_inputs), backend)
    except Exception as error:
        compiled.give_up(Fallback("compile", f"compiling failed: {summary(error)}"))
    return compiled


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
        return lambda inputs, caller: whole(*inputs)
    main = backend.compile(unit.module, prologue.example_inputs(example_inputs))
    return lambda inputs, caller: main(*prologue.inputs(inputs, caller))
