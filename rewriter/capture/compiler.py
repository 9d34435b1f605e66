"""From one Dynamo graph to something that runs: trace to ATen, run the passes, call the backend."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from rewriter.backends import EAGER, Backend
from rewriter.capture.to_aten import InnerTensor, to_aten
from rewriter.engine.edit import KERNEL, copy_of
from rewriter.engine.effects import written_inputs
from rewriter.engine.log import Fallback, GraphLog, Lowered, Rewritten
from rewriter.engine.manager import run_passes
from rewriter.engine.prologue import split_prologue
from rewriter.engine.step import Step
from rewriter.engine.unit import Unit
from rewriter.errors import summary
from rewriter.options import Options
from rewriter.torch_internals import adjust_fake_results, fake_mode, pytree

NEEDS_GRADIENTS = Fallback(
    "gradients", "gradients are needed, so the original code runs; call the model under torch.no_grad()"
)


class KernelFailed(Exception):
    """A kernel failed where the original code runs. The graph's inputs are as they were before the call."""

    def __init__(self, kernel: str, reason: str) -> None:
        super().__init__(kernel, reason)
        self.kernel, self.reason = kernel, reason


class Origin(NamedTuple):
    """What is known of the region that a graph was captured in."""

    names: Mapping[int, str]
    source: str
    on_trial: bool
    is_repeated: bool


@dataclass
class Compiled:
    """Runs the rewritten graph, or the captured one once the rewritten one has failed."""

    log: GraphLog
    captured: Callable[..., Any]
    rewritten: Callable[[Sequence[Any], Step | None], Any] | None = None
    lowered: GraphModule | None = None  # as it was before the backend had it
    written_inputs: list[int] | None = None  # None if they are not known
    inner: Sequence[InnerTensor] = ()
    has_run: bool = False

    def all_inputs(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """What every form of the graph takes."""
        return [*inputs, *(x.of(inputs) for x in self.inner)]

    def __call__(self, inputs: Sequence[Any], step: Step | None = None) -> Any:
        if self.rewritten is None:
            return self.captured(*inputs)
        # An operator that the machine lacks fails on the first call, so only that one pays for the copies.
        can_retry = not (self.written_inputs and self.has_run)
        saved = [(inputs[i], inputs[i].clone()) for i in self.written_inputs or () if can_retry]
        try:
            outputs = self.rewritten(inputs, step)
        except Exception as error:
            if not can_retry or isinstance(error, torch.OutOfMemoryError):
                raise
            failure = error
        else:
            self.has_run = True
            return outputs
        return self._recover(failure, inputs, saved)

    def _recover(self, failure: Exception, inputs: Sequence[Any], saved: Sequence[tuple[Tensor, Tensor]]) -> Any:
        def rewind() -> None:
            for x, before in saved:
                x.copy_(before)

        assert self.lowered is not None
        rewind()
        culprit = _failing_kernel(self.lowered, inputs)
        rewind()
        outputs = self.captured(*inputs)  # if the inputs are at fault, this raises the model's own error
        if culprit is None:
            self.give_up(Fallback("compile", f"the compiled graph failed to run: {summary(failure)}"))
            return outputs
        rewind()
        self.give_up(_without(culprit.kernel, culprit.reason))
        raise culprit

    def give_up(self, fallback: Fallback) -> None:
        self.rewritten = None
        self.log.events[:] = [event for event in self.log.events if not isinstance(event, Lowered)]
        self.log.events.append(fallback)


def _failing_kernel(lowered: GraphModule, inputs: Sequence[Any]) -> KernelFailed | None:
    class Blaming(Interpreter):
        def run_node(self, node: Node) -> Any:
            self.kernel = node.meta.get(KERNEL)
            return super().run_node(node)

    interpreter = Blaming(lowered)
    interpreter.extra_traceback = False
    try:
        interpreter.run(*inputs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return interpreter.kernel and KernelFailed(interpreter.kernel, f"it failed to run: {summary(error)}")
    return None


def _without(kernel: str, reason: str) -> Fallback:
    return Fallback("kernel", f"the sites of {kernel} run without it, because {reason}")


def compile_graph(
    captured: GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    origin: Origin,
    failed_kernels: Mapping[str, str],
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
        adjust_fake_results(fake_mode([]), platform.fake_result)
        module, compiled.inner = to_aten(captured, example_inputs, origin.names)
        compiled.written_inputs = written_inputs(module.graph)
        unit = Unit(module, compiled.log, origin.names, origin.source, origin.is_repeated)
        run_passes(unit, options.passes_for(platform, failed_kernels))
        if origin.on_trial and not unit.log.changed:
            return compiled
        unit.log.events += (Fallback("platform", reason) for reason in platform.shortfalls(options.target))
        declined = {name for site in unit.log.events if isinstance(site, Lowered) for name in site.declined}
        unit.log.events += (_without(*failure) for failure in failed_kernels.items() if failure[0] in declined)
        if not options.preview:
            worth_compiling = not origin.on_trial or unit.log.of(Rewritten)  # a lone linear is not
            backend = options.backend_for(platform) if worth_compiling else EAGER
            unit.log.backend = backend.name if worth_compiling else ""
            compiled.lowered = copy_of(unit.module)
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
        return lambda inputs, step: whole(*inputs)
    main = backend.compile(unit.module, prologue.example_inputs(example_inputs))
    return lambda inputs, step: main(*prologue.inputs(inputs, step))
