"""What compiles a rewritten graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from rewriter.engine.nodes import holds, is_cast, is_tensor, is_widening, tests_values, value
from rewriter.errors import unknown
from rewriter.torch_internals import inductor, named_backend

CompileFunction = Callable[[GraphModule, list[Any]], Callable[..., Any]]


@dataclass(frozen=True)
class Backend:
    name: str
    compile: CompileFunction


def _as_it_is(graph: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    return graph.forward


def _inductor(graph: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    # Inductor drops roundings inside a fused loop. One that is coarser than the results' own is meant.
    results = {value(node).dtype for node in graph.graph.output_node().all_input_nodes if is_tensor(node)}
    roundings = {value(node).dtype for node in graph.graph.nodes if is_cast(node) and not is_widening(node)}
    meant = any(result.is_floating_point and not holds(dtype, result) for dtype in roundings for result in results)
    return inductor(graph, example_inputs, keep_roundings=meant or _guards_against_overflow(graph))


def _guards_against_overflow(graph: GraphModule) -> bool:
    """Whether code looks for float16's infinities. Inductor would show it float32 values, which have not overflowed."""
    tensors = [node for node in graph.graph.nodes if is_tensor(node)]
    return any(value(node).dtype == torch.float16 for node in tensors) and any(map(tests_values, tensors))


EAGER = Backend("eager", _as_it_is)
INDUCTOR = Backend("inductor", _inductor)


def find_backend(choice: str | CompileFunction, of_platforms: Sequence[Backend]) -> Backend:
    if callable(choice):
        return Backend(getattr(choice, "__name__", type(choice).__name__), choice)
    ours = {backend.name: backend for backend in (EAGER, INDUCTOR, *of_platforms)}
    if choice in ours:
        return ours[choice]
    if choice not in torch.compiler.list_backends(exclude_tags=()):
        raise unknown("backend", choice, dict.fromkeys(["auto", *ours, *torch.compiler.list_backends()]))
    return Backend(choice, named_backend(choice))
