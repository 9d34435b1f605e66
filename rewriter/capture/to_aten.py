"""Turns the graph that Dynamo captured into one of ATen operators with fake values."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Interpreter, traceback

from rewriter.engine.edit import IN_AUTOCAST, trace
from rewriter.errors import RewriteError
from rewriter.torch_internals import ENTER_AUTOCAST, EXIT_AUTOCAST, as_fakes, inner_tensor_paths, is_fake


class InnerTensor(NamedTuple):
    """A tensor inside an input of a wrapper class, such as the integers of a quantized weight."""

    position: int
    path: str

    def of(self, inputs: Sequence[Any]) -> torch.Tensor:
        return attrgetter(self.path)(inputs[self.position])


def to_aten(
    captured: GraphModule, example_inputs: Sequence[Any], names: Mapping[int, str]
) -> tuple[GraphModule, list[InnerTensor]]:
    """The graph takes the captured inputs, and then the inner tensors that it reads, which must not be baked in."""
    if any(hasattr(x, "device_mesh") for x in example_inputs):
        raise RewriteError("it holds DTensors, as under tensor parallelism, and the rules cannot follow their sharding")
    fakes = as_fakes(example_inputs)
    inner = [InnerTensor(position, path) for position, x in enumerate(fakes) for path in inner_tensor_paths(x)]
    with traceback.preserve_node_meta():  # keeps each node's source line and module
        module = trace(
            lambda *given: _WithAutocast(captured).run(*given[: len(fakes)]), [*fakes, *(x.of(fakes) for x in inner)]
        )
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
    return module, read


def mark_autocast(module: GraphModule) -> None:
    depth = 0
    for node in module.graph.nodes:
        depth += (node.target is ENTER_AUTOCAST) - (node.target is EXIT_AUTOCAST)
        node.meta[IN_AUTOCAST] = depth > 0


class _WithAutocast(Interpreter):
    """The tracer records Dynamo's autocast nodes without running them, which would give the fakes wrong dtypes."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as self._open:  # closes what an error leaves open
            return super().run(*args, **kwargs)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is EXIT_AUTOCAST:
            return args[0].close()
        if target is not ENTER_AUTOCAST:
            return super().call_function(target, args, kwargs)
        scope, wanted = self._open.enter_context(ExitStack()), torch.autocast(*args)
        device, dtype, enabled = wanted.device, wanted.fast_dtype, args[2]
        if enabled != torch.is_autocast_enabled(device) or (enabled and dtype != torch.get_autocast_dtype(device)):
            scope.enter_context(wanted)  # one that changes nothing is left out, so that rules can work inside it
        return scope
