"""Turns the graph that Dynamo captured into one of ATen operators with fake values."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Interpreter, Node, traceback

from rewriter._torch.dynamo import GET_DATA, as_fakes
from rewriter._torch.operators import ENTER_AUTOCAST, EXIT_AUTOCAST, SET_SDPA_BACKENDS, sdpa_backends
from rewriter._torch.tensors import inner_tensor_paths, is_fake, size_hint, symbols_of
from rewriter.errors import RewriteError
from rewriter.frontend.autocast import Block, call_in
from rewriter.frontend.floats import OpenFloat, call_with_floats, open_floats
from rewriter.frontend.masks import mask_spans
from rewriter.ir.aliasing import reads_by_offset
from rewriter.ir.edit import IN_AUTOCAST, SDPA_CHOICE, trace
from rewriter.ir.nodes import aten, is_tensor, value
from rewriter.ir.sdpa_choice import Choice

_KEPT = "custom"  # what a node has under this key in its `meta` passes to the nodes that are traced from it


class InnerTensor(NamedTuple):
    """A tensor inside an input of a wrapper class, such as the integers of a quantized weight."""

    position: int
    path: str

    def of(self, inputs: Sequence[Any]) -> torch.Tensor:
        return attrgetter(self.path)(inputs[self.position])


@dataclass(frozen=True)
class Inputs:
    """Maps the captured inputs to those of the graph in ATen's operators."""

    unread: Mapping[int, Any] = field(default_factory=dict)  # numbers that the graph does without, by position
    inner: Sequence[InnerTensor] = ()  # these come last

    def of(self, captured: Sequence[Any]) -> Sequence[Any]:
        if not self.unread and not self.inner:
            return captured
        return [*(x for i, x in enumerate(captured) if i not in self.unread), *(x.of(captured) for x in self.inner)]

    def as_captured(self, given: Sequence[Any]) -> list[Any]:
        captured = list(given[: len(given) - len(self.inner)])
        for position, x in self.unread.items():
            captured.insert(position, x)
        return captured


def to_aten(
    captured: GraphModule,
    example_inputs: Sequence[Any],
    names: Mapping[int, str],
    fixed_floats: Collection[Node] = (),
    is_for_good: bool = True,
) -> tuple[GraphModule, Inputs]:
    """The graph also takes the inner tensors that it reads, which must not be baked in."""
    if any(hasattr(x, "device_mesh") for x in example_inputs):
        raise RewriteError("it holds DTensors, as under tensor parallelism, and the rules cannot follow their sharding")
    _note_sdpa_choices(captured)
    fakes = as_fakes(example_inputs)
    inner = [InnerTensor(position, path) for position, x in enumerate(fakes) for path in inner_tensor_paths(x)]
    with traceback.preserve_node_meta():  # keeps each node's source line and module
        interpreter = _Faithfully(captured, fixed_floats, is_for_good)
        module = trace(lambda *given: interpreter.run(*given[: len(fakes)]), [*fakes, *(x.of(fakes) for x in inner)])
    inputs = module.graph.find_nodes(op="placeholder")
    for node, x in zip(inputs, [*example_inputs, *(example_inputs[x.position] for x in inner)], strict=True):
        node.meta["label"] = names.get(id(x))
        node.meta["is_weight"] = isinstance(x, torch.nn.Parameter)
    read = []
    for node, x in zip(inputs[len(fakes) :], inner, strict=True):
        if node.users:
            read.append(x)
        else:
            module.graph.erase_node(node)
    if any(is_fake(getattr(module, node.target)) for node in module.graph.find_nodes(op="get_attr")):
        raise RewriteError("the code reads a tensor that is not among its inputs")
    mark_autocast(module)
    for node in module.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        node.meta[SDPA_CHOICE] = node.meta.get(_KEPT, {}).get(SDPA_CHOICE)
    unread = _unread_numbers(captured, module)
    for position in unread:
        module.graph.erase_node(inputs[position])
    module.recompile()
    return module, Inputs({position: size_hint(example_inputs[position]) for position in unread}, read)


def rerunning(captured: GraphModule) -> Callable[..., Any]:
    """Runs the graph on other fakes, also once Dynamo has dropped what it knew of its inputs."""
    idle = _Faithfully(captured, open_floats(captured), is_for_good=False)

    def run(*inputs: Any, autocasts: Sequence[Block]) -> Any:
        interpreter = copy(idle)
        interpreter._autocasts = list(autocasts)
        return interpreter.run(*inputs)

    return run


def _unread_numbers(captured: GraphModule, module: GraphModule) -> list[int]:
    """Floats that have become constants, and integers such as a view's offset. They would tell equal graphs apart."""
    floats = {read.all_input_nodes[0] for read in open_floats(captured)}
    pairs = list(zip(*(x.graph.find_nodes(op="placeholder") for x in (captured, module)), strict=False))
    sizes = symbols_of([value(node) for node in module.graph.find_nodes(op="placeholder") if is_tensor(node)])

    def is_needless(given: Node, node: Node) -> bool:
        is_an_integer = isinstance(value(node), int | torch.SymInt) and not reads_by_offset(module.graph)
        return given in floats or (is_an_integer and not symbols_of([value(node)]) & sizes)

    return [position for position, (given, node) in enumerate(pairs) if not node.users and is_needless(given, node)]


def _note_sdpa_choices(captured: GraphModule) -> None:
    """Dynamo leaves a call at each end of an `sdpa_kernel` block, and the second puts back what held before."""
    scopes = [Choice(tuple(backend.name for backend in sdpa_backends()), False)]
    for node in captured.graph.nodes:
        if node.target is SET_SDPA_BACKENDS:
            names = tuple(str(x.args[0]) if isinstance(x, Node) else x.name for x in node.args[0])
            if len(scopes) > 1 and set(names) == set(scopes[-2].backends):
                scopes.pop()
            else:
                scopes.append(Choice(names, any(node.args[1:])))
        elif len(scopes) > 1:
            node.meta[_KEPT] = {**node.meta.get(_KEPT, {}), SDPA_CHOICE: scopes[-1]}


def mark_autocast(module: GraphModule) -> None:
    depth = 0
    for node in module.graph.nodes:
        depth += (node.target is ENTER_AUTOCAST) - (node.target is EXIT_AUTOCAST)
        node.meta[IN_AUTOCAST] = depth > 0


class _Faithfully(Interpreter):
    """Runs those of Dynamo's nodes that the tracer gets wrong. It would record autocast without entering it, say."""

    def __init__(self, captured: GraphModule, fixed_floats: Collection[Node], is_for_good: bool) -> None:
        super().__init__(captured)
        self._floats, self._fixed_floats, self._is_for_good = open_floats(captured), fixed_floats, is_for_good
        self._autocasts: list[Block] = []
        spans = list(mask_spans(captured))
        self._masks = {span.nodes[0]: (span, span.traced(captured)) for span in spans}
        self._in_masks = {node for span in spans for node in span.nodes}

    def run_node(self, node: Node) -> Any:
        if node in self._masks:
            span, traced = self._masks[node]
            with self._set_current_node(node):
                self.env.update(zip(span.results, traced(*(self.env[x] for x in span.inputs)), strict=True))
        if node in self._in_masks:
            return None
        if not node.op.startswith("call_"):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if node.target is ENTER_AUTOCAST:
            self._autocasts.append(block := list(args))
            return block
        if node.target is EXIT_AUTOCAST:
            self._autocasts = [block for block in self._autocasts if block is not args[0]]
            return None
        if node in self._floats:
            symbol = node.meta["example_value"]
            return size_hint(symbol) if node in self._fixed_floats else OpenFloat(args[0], symbol)

        def as_it_is(*args: Any, **kwargs: Any) -> Any:
            return getattr(self, node.op)(node.target, args, kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            return call_in(self._autocasts, as_it_is, args, kwargs)

        with self._set_current_node(node):
            if any(isinstance(self.env[arg], OpenFloat) for arg in node.all_input_nodes):
                return call_with_floats(node, call, args, kwargs, self._is_for_good)
            return call(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        backends = sdpa_backends()
        try:
            return super().run(*args, **kwargs)
        finally:
            SET_SDPA_BACKENDS(backends)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is GET_DATA:  # the tracer would lose sight of it
            return args[0].detach()
        return super().call_function(target, args, kwargs)
