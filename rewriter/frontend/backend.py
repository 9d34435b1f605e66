"""Our backend for Dynamo. It turns a captured graph into ATen's operators, and looks that up or compiles it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from rewriter._torch import dynamo, pytree
from rewriter._torch.dispatch import has_function_override
from rewriter._torch.limits import stop_counting
from rewriter._torch.tensors import adjust_fake_results, conditions_on, fake_mode
from rewriter._torch.thresholds import ignore_thresholds
from rewriter.cache.artifact import Artifact
from rewriter.cache.key import Key, Unstorable, key_of, names_of, text_of
from rewriter.compiler import pipeline
from rewriter.compiler.manager import PassManager
from rewriter.errors import summary
from rewriter.frontend.call import Call, at_the_limit, current_call
from rewriter.frontend.failures import SETS_DATA, Refused
from rewriter.frontend.floats import fix, open_floats
from rewriter.frontend.masks import mask_spans
from rewriter.frontend.progress import compiling
from rewriter.frontend.running import runner
from rewriter.frontend.to_aten import Inputs, to_aten
from rewriter.frontend.varying import float_name
from rewriter.interrupts import raise_interrupt
from rewriter.ir.effects import effects_of
from rewriter.ir.nodes import value
from rewriter.ir.unit import Unit
from rewriter.numerics.check import Compiled
from rewriter.numerics.liveness import require_live_devices
from rewriter.plan.fallback import Fallback, Kind
from rewriter.plan.graph import COMPILED, FIRST_CALL, Plan
from rewriter.platforms.platform import Platform

NEEDS_GRADIENTS = Fallback(
    Kind.GRADIENTS, "gradients are needed, so the original code runs; call the model under torch.no_grad()"
)
TRANSFORMED = Fallback(Kind.GRADIENTS, "forward-mode gradients or a transform such as vmap need the original code")
_OWN_GRADIENTS = Fallback(Kind.GRADIENTS, "the code turns gradients on itself, so the original code runs")
_OTHER_CODE = "no graph in the file computes what its code does now"


class OpenMoreIntegers(Exception):
    """The file lacks this graph, but may have one that takes some of its integers as inputs."""


def backend(captured: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    call, mode = current_call.get(), fake_mode([])
    assert call.tracing
    call.tracing.captured.append(captured)
    call.tracing.held.callback(dynamo.forget_fakes, mode)
    call.tracing.branches_on_sizes |= dynamo.has_branched_on_sizes(mode)
    stop_counting(captured)
    if any(dynamo.sets_data(node.target) for node in captured.graph.nodes):
        raise Refused(SETS_DATA)
    dynamo.guard_callable_objects_by_class()
    dynamo.guard_parametrized_by_kind()
    ignore_thresholds(mode)
    if not call.in_pieces:
        dynamo.ignore_bases(mode)
        dynamo.drop_guards_on_bases(mode)
    artifact, inputs = _Request(call, captured, example_inputs).serve()
    return runner(artifact, inputs, call, any(map(has_function_override, example_inputs)))


@dataclass
class _Graph:
    """The captured graph in ATen's operators, with some of its floats as constants."""

    unit: Unit
    inputs: Inputs
    fixed: Collection[Node]
    key: Key | None = None
    why_no_key: str = ""
    fakes: list[Any] = field(default_factory=list)


class _Request:
    """For the code of one captured graph."""

    def __init__(self, call: Call, captured: GraphModule, example_inputs: Sequence[Any]) -> None:
        assert call.tracing
        self._call, self._tracing, self._context = call, call.tracing, call.context
        self._captured, self._example_inputs = captured, example_inputs
        self._tensors = [x for x in example_inputs if isinstance(x, torch.Tensor)]
        self._options, self._cache = call.context.options, call.context.cache
        self._graphs: dict[frozenset[Node], _Graph] = {}

    def serve(self) -> tuple[Artifact, Inputs]:
        plan = Plan()
        if not (obstacle := _need_for_gradients(self._captured, self._tensors)):
            try:
                platform = self._options.platform_for(self._tensors)
                plan.platform = platform.name
                adjust_fake_results(fake_mode([]), platform.fake_result)
                if served := self._found_or_compiled(platform, plan):
                    return served
                obstacle = at_the_limit(self._options.max_compiles, self._tracing.cause)
                self._tracing.was_refused = True
            except OpenMoreIntegers:
                raise
            except Exception as error:
                raise_interrupt(error)
                require_live_devices(self._tensors, error)
                obstacle = Fallback(Kind.COMPILE, f"compiling failed: {summary(error)}")
        if obstacle.kind != Kind.RECOMPILES:
            self._tracing.origins.append(COMPILED)
        plan.give_up(obstacle)
        return Artifact(Compiled(plan, self._original(Inputs()))), Inputs()

    def _found_or_compiled(self, platform: Platform, plan: Plan) -> tuple[Artifact, Inputs] | None:
        """A graph with fewer floats open serves too, so each choice that is known to have been made is looked for."""
        floats = {x: float_name(self._tracing.function, dynamo.source_of_float(x)) for x in open_floats(self._captured)}

        def all_but(names: Collection[str]) -> frozenset[Node]:
            return frozenset(read for read, name in floats.items() if name not in names)

        fixed = all_but(self._tracing.open_floats)
        choices = dict.fromkeys([fixed, *map(all_but, reversed(self._tracing.earlier_floats)), all_but(())])
        for choice in choices:
            if served := self._found(self._graph(choice, platform), platform, self._call.size):
                names = frozenset(name for read, name in floats.items() if read not in choice)
                self._cache.note_open_floats(type(self._call.module).__name__, names)
                return served
        if self._tracing.more_integers and self._cache.file is not None:
            raise OpenMoreIntegers
        fixed |= self._floats_that_rules_need(fixed, platform)
        graph = self._graph(fixed, platform)
        if fixed not in choices and (served := self._found(graph, platform, self._call.size)):
            return served
        if graph.key and self._cache.file is not None:
            changed = _OTHER_CODE if self._tracing.cause in ("", FIRST_CALL) else self._tracing.cause
            self._tracing.cause = self._cache.why_not_in_the_file(graph.key) or changed
        elif self._cache.file is not None:
            self._tracing.cause = f"no file can hold its graph, because {graph.why_no_key}"
        if self._tracing.may_compile:
            return self._compiled(graph, platform, plan), graph.inputs
        return self._found(graph, platform, 0)  # one that was tuned for smaller calls

    def _graph(self, fixed: frozenset[Node], platform: Platform) -> _Graph:
        if fixed not in self._graphs:
            call, options = self._call, self._options
            module, inputs = to_aten(self._captured, self._example_inputs, names := call.names(), fixed)
            unit = Unit(module, Plan(), names, call.source(), {} if options.keep_graphs else None, call.is_block)
            unit.is_a_piece = call.in_pieces and options.rank_count > 1
            graph = self._graphs[fixed] = _Graph(unit, inputs, fixed)
            graph.fakes = value(unit.graph.find_nodes(op="placeholder"))
            try:
                graph.key = self._key(unit, platform)
            except Unstorable as error:
                graph.why_no_key = str(error)
        return self._graphs[fixed]

    def _key(self, unit: Unit, platform: Platform) -> Key:
        """Code that is not ours counts by what it makes of this graph, which no edit or setting can hide from."""
        options = self._options
        if not options.is_for_real:  # nothing is stored, and a listing holds the names
            return key_of(unit, {}, platform.name, unit.is_block, unit.is_a_piece, names_of(unit))
        own_backend = id(options.backend) if callable(options.backend) else None
        key = key_of(unit, options.key(platform), unit.is_block, unit.is_a_piece, own_backend)
        if key.digest not in (known := self._context.keys):
            copies = pipeline.with_extensions(unit, PassManager(options, platform))
            made = [(text_of(x.module), x.plan.outline(), effects_of(x.module)) for x in copies]
            known[key.digest] = key.including(made)
        return key._replace(digest=known[key.digest])

    def _found(self, graph: _Graph, platform: Platform, size: int) -> tuple[Artifact, Inputs] | None:
        trace = names_of(graph.unit), self._original(graph.inputs), graph.fakes
        if not (found := graph.key and self._cache.find(graph.key, platform.name, *trace, size, self._context.faults)):
            return None
        fix(graph.fixed)
        self._tracing.origins.append(found[1])
        return found[0], graph.inputs

    def _compiled(self, graph: _Graph, platform: Platform, plan: Plan) -> Artifact:
        raise_interrupt()
        fix(graph.fixed)
        self._tracing.until_a_compile.close()
        unit, options, faults, names = graph.unit, self._options, self._context.faults, names_of(graph.unit)
        unit.plan, inputs = plan, graph.inputs.of(self._example_inputs)
        manager = PassManager(options, platform, dict(faults))
        with compiling(self._call.title, options.is_for_real):
            compiled = pipeline.compile_graph(unit, inputs, self._original(graph.inputs), manager)
        self._tracing.origins.append(COMPILED)
        artifact = Artifact(compiled, graph.key, conditions_on(graph.fakes), names, frozenset(faults), graph.why_no_key)
        self._call.to_store += (self._cache.add(artifact),)
        return artifact

    def _floats_that_rules_need(self, fixed: frozenset[Node], platform: Platform) -> frozenset[Node]:
        """Those of the others that must be constants for a match, such as an epsilon."""

        def matches(more: Collection[Node]) -> int:
            module, _ = to_aten(self._captured, self._example_inputs, {}, {*fixed, *more}, is_for_good=False)
            return pipeline.count_matches(Unit(module, Plan(), {}, ""), PassManager(self._options, platform))

        floats = [read for read in open_floats(self._captured) if read not in fixed]
        if not floats or matches([]) >= (most := matches(floats)):
            return frozenset()
        return frozenset(read for read in floats if matches([x for x in floats if x is not read]) < most)

    def _original(self, inputs: Inputs) -> Callable[..., Any]:
        """Dynamo's graph, as a function of the inputs that the graph in ATen's operators takes."""
        forward = partial(_as_captured, self._captured, inputs)
        has_no_values = self._tensors and all(x.is_meta for x in self._tensors)
        return _shapes_only(forward) if self._options.preview and has_no_values else forward


def _as_captured(captured: GraphModule, inputs: Inputs, *given: Any) -> Any:
    return captured.forward(*inputs.as_captured(given))


def _need_for_gradients(captured: GraphModule, tensors: Sequence[torch.Tensor]) -> Fallback | None:
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return NEEDS_GRADIENTS
    masks = {node for span in mask_spans(captured) for node in span.nodes if dynamo.vmap_step(node.target)}
    if any(dynamo.is_transform(node.target) and node not in masks for node in captured.graph.nodes):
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
