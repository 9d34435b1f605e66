"""What compiles a rewritten graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from rewriter._torch.compilers import inductor, inductor_settings, named_backend
from rewriter.cache.disk import digest
from rewriter.errors import unknown
from rewriter.ir.aliasing import is_view
from rewriter.ir.nodes import aten, holds, is_cast, is_tensor, is_widening, tests_values, value
from rewriter.plan.graph import NO_BACKEND

CompileFunction = Callable[[GraphModule, list[Any]], Callable[..., Any]]


@dataclass(frozen=True)
class Backend:
    name: str
    compile: CompileFunction
    replays: bool = False  # it records launches, and then runs no Python


def _as_it_is(graph: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    return graph.forward


def _inductor(graph: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    # Inductor drops roundings inside a fused loop. One that is coarser than the results' own is meant.
    results = {value(node).dtype for node in graph.graph.output_node().all_input_nodes if is_tensor(node)}
    roundings = {value(node).dtype for node in graph.graph.nodes if is_cast(node) and not is_widening(node)}
    meant = {x for x in roundings if any(result.is_floating_point and not holds(x, result) for result in results)}
    is_guarded = _guards_against_overflow(graph)
    if torch.__version__ < "2.13":
        _force_roundings(graph, meant, is_guarded)
    return inductor(graph, example_inputs, keep_roundings=bool(meant) or is_guarded)


def _guards_against_overflow(graph: GraphModule) -> bool:
    """Whether code looks for float16's infinities. Inductor would show it float32 values, which have not overflowed."""
    tensors = [node for node in graph.graph.nodes if is_tensor(node)]
    return any(value(node).dtype == torch.float16 for node in tensors) and any(map(tests_values, tensors))


def _force_roundings(module: GraphModule, casts_to: set[torch.dtype], all_in_float16: bool) -> None:
    """An older Inductor drops roundings even when told to keep them. It cannot if it has to show the bits."""
    graph = module.graph
    for node in [node for node in graph.nodes if node.op == "call_function" and is_tensor(node)]:
        dtype, is_fusible = value(node).dtype, is_cast(node) or torch.Tag.pointwise in getattr(node.target, "tags", ())
        is_meant = (is_cast(node) and dtype in casts_to) or (all_in_float16 and is_fusible and dtype == torch.float16)
        if is_meant and dtype.itemsize == 2 and not is_view(node):
            with graph.inserting_before(node.next):
                bits = graph.call_function(aten.view.dtype, (node, torch.int16))
                same_bits = graph.call_function(aten.bitwise_or.Scalar, (bits, 0))
                rounded = graph.call_function(aten.view.dtype, (same_bits, dtype))
            rounded.meta = dict(node.meta)
            node.replace_all_uses_with(rounded)
            bits.replace_input_with(rounded, node)
    module.recompile()


def inductors_requirements() -> dict[str, str]:
    return {"Inductor's configuration": digest(inductor_settings())}


EAGER = Backend(NO_BACKEND, _as_it_is)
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
