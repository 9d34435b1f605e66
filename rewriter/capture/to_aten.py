"""Turns the graph that Dynamo captured into one of ATen operators with fake values."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, traceback

from rewriter.engine.edit import IN_AUTOCAST, trace
from rewriter.torch_internals import ENTER_AUTOCAST, EXIT_AUTOCAST, as_fakes


def to_aten(captured: GraphModule, example_inputs: Sequence[Any], names: Mapping[int, str]) -> GraphModule:
    with traceback.preserve_node_meta():  # keeps each node's source line and module
        module = trace(_WithAutocast(captured).run, as_fakes(example_inputs))
    for node, x in zip(module.graph.find_nodes(op="placeholder"), example_inputs, strict=True):
        node.meta["label"] = names.get(id(x))
        node.meta["is_weight"] = isinstance(x, torch.nn.Parameter)
    mark_autocast(module)
    return module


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
