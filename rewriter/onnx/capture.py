"""One call of a whole model as one ATen graph with fixed sizes, whose placeholders are all named tensors."""

import copy
import inspect
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

from rewriter.capture.dry_run import leaving_no_trace
from rewriter.capture.region import running_as_written
from rewriter.engine.effects import storages, written_by
from rewriter.engine.listing import type_text
from rewriter.engine.nodes import aten
from rewriter.errors import RewriteError, summary
from rewriter.torch_internals import pytree
from rewriter.torch_internals.operators import METADATA_ASSERTION


@dataclass
class Program:
    module: GraphModule
    tensors: dict[Node, Tensor]  # the value of each placeholder
    names: dict[Node, str]
    inputs: list[Node]  # the placeholders that the caller fills; the others are weights and tables
    outputs: list[str]

    @property
    def weights(self) -> dict[str, Tensor]:
        return {self.names[node]: tensor for node, tensor in self.tensors.items() if node not in self.inputs}

    def written_memory(self) -> set[int]:
        return storages([written_by(node) for node in self.module.graph.nodes if node.target != aten.detach_.default])


class FlatCall(nn.Module):
    """A call as a function from tensors to tensors. Every other argument keeps the value that it had."""

    def __init__(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        super().__init__()
        if isinstance(args, Tensor | Mapping):
            raise TypeError(f"args must be a tuple of the model's arguments, not a {type(args).__name__}")
        self.model = model
        arguments = _by_name(model, args, kwargs)
        leaves, spec = pytree.tree_flatten(list(arguments.values()))
        tensors = {name: x for name, x in _leaves(arguments).items() if isinstance(x, Tensor)}
        # One opaque object, so that torch.export does not take the arguments for the model's own tensors.
        self.given = _Arguments(arguments, tensors, leaves, spec, list(kwargs), {})

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given, pending = self.given, iter(tensors)
        # Copies, since the model may write to an argument.
        leaves = [next(pending).clone() if isinstance(x, Tensor) else copy.deepcopy(x) for x in given.leaves]
        values = pytree.tree_unflatten(leaves, given.spec)
        count = len(values) - len(given.keywords)
        result = self.model(*values[:count], **dict(zip(given.keywords, values[count:], strict=True)))
        results = _leaves(result if isinstance(result, Mapping) else {"output": result})
        given.results = {name: x.dtype if isinstance(x, Tensor) else type(x) for name, x in results.items()}
        return tuple(x for x in results.values() if isinstance(x, Tensor))

    def remarks(self) -> Iterator[str]:
        given = self.given
        if sizes := [f"{name} {type_text(x)}" for name, x in given.tensors.items()]:
            yield f"Input sizes are fixed: {', '.join(sizes)}."
        if baked := [f"{name}={textwrap.shorten(repr(x), 120)}" for name, x in _without_tensors(given.by_name)]:
            yield f"Arguments that are baked in: {', '.join(baked)}."
        if dropped := [name for name, kind in given.results.items() if isinstance(kind, type)]:
            yield f"Results that are not tensors are left out: {', '.join(dropped)}."
        kinds = [*((name, x.dtype) for name, x in given.tensors.items()), *given.results.items()]
        if pairs := [name for name, kind in kinds if isinstance(kind, torch.dtype) and kind.is_complex]:
            yield f"Complex tensors have a last axis of (real, imaginary): {', '.join(pairs)}."


@dataclass
class _Arguments:
    by_name: dict[str, Any]
    tensors: dict[str, Tensor]
    leaves: list[Any]
    spec: pytree.TreeSpec
    keywords: list[str]
    results: dict[str, torch.dtype | type]  # of the last call


def capture_call(call: FlatCall) -> Program:
    """Captures a model, and leaves it as it was."""
    with running_as_written():
        # A real call fills the model's caches, which the trace would otherwise fill with fake tensors.
        with leaving_no_trace(call):
            call(*call.given.tensors.values())
        with leaving_no_trace(call):
            return capture(call)


def capture(call: FlatCall) -> Program:
    inputs = tuple(x.detach() for x in call.given.tensors.values())  # distinct, even if one is passed twice
    try:
        exported = torch.export.export(call, inputs, strict=False)
    except Exception as error:
        raise RewriteError(f"ONNX needs the model as one graph, and torch.export failed: {summary(error)}") from error
    outputs = [name for name, kind in call.given.results.items() if isinstance(kind, torch.dtype)]
    if not outputs:
        raise RewriteError("the model returns no tensor, so there is nothing to export")
    # A module of its own, without the hooks that tie a graph to its signature.
    module = GraphModule(exported.graph_module, exported.graph)
    for node in module.graph.find_nodes(op="call_function", target=METADATA_ASSERTION):
        module.graph.erase_node(node)  # the rules would take it for another user of the tensor

    program = Program(module, {}, {}, [], outputs)
    state, written = {**exported.state_dict, **exported.constants}, program.written_memory()
    arguments = iter(call.given.tensors.items())
    for node, spec in zip(module.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            name, tensor = next(arguments)
            program.inputs.append(node)
        else:
            name, tensor = str(spec.target).removeprefix("model."), state[str(spec.target)]
            is_literal = all(user.target == aten.lift_fresh_copy.default for user in node.users)  # `torch.tensor(...)`
            if storages(node) & written and not is_literal:
                raise RewriteError(f"the model writes to its own {name}, and an ONNX graph keeps no state")
        program.names[node], program.tensors[node] = fresh(name, program.names.values()), tensor
    return program


def fresh(wish: str, taken: Collection[str]) -> str:
    name, count = wish, 1
    while name in taken:
        name = f"{wish}_{(count := count + 1)}"
    return name


def _by_name(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += (f"input_{index}" for index in range(len(names), len(args)))
    return dict(**dict(zip(names, args, strict=False)), **kwargs)


def _leaves(tree: Mapping[Any, Any]) -> dict[str, Any]:
    """The leaves other than None, by path, as in `tables_0`."""
    leaves: dict[str, Any] = {}
    for path, leaf in pytree.tree_leaves_with_path(dict(tree)):
        if leaf is not None:
            leaves[fresh("_".join(re.findall(r"\w+", pytree.keystr(path))), leaves)] = leaf
    return leaves


def _without_tensors(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, argument in arguments.items():
        if any(isinstance(x, Tensor) for x in pytree.tree_leaves(argument)):
            yield from ((path, x) for path, x in _leaves({name: argument}).items() if not isinstance(x, Tensor))
        else:
            yield name, argument
