"""One call of a whole model as one ATen graph, whose placeholders are all named tensors."""

import copy
import inspect
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.export.graph_signature import InputKind
from torch.fx import Graph, GraphModule, Node

from rewriter._torch import pytree
from rewriter._torch.operators import METADATA_ASSERTION
from rewriter._torch.tensors import branched_on, symbols_of
from rewriter.errors import RewriteError, summary
from rewriter.ir.aliasing import storages, written_by
from rewriter.ir.nodes import aten, value
from rewriter.numerics.dry_run import leaving_no_trace
from rewriter.onnx.repeats import BlockCall, Recorder, Tracing, standing_in
from rewriter.onnx.sizes import KeepingSizesOpen, TableMakers, as_dynamic_shapes, grid_sizes, open_axes, pooled_over
from rewriter.runtime.region import running_as_written


class TakenForFixed(Exception):
    """It holds the open axes for whose other sizes the graph may be wrong, each with the place that is the cause."""


@dataclass
class Program:
    module: GraphModule
    tensors: dict[Node, Tensor]  # the value of each placeholder
    names: dict[Node, str]
    inputs: list[Node]  # the placeholders that the caller fills; the others are weights and tables
    outputs: list[str]
    calls: Sequence[BlockCall] = ()
    parameter_names: Mapping[int, str] = field(default_factory=dict)  # by id
    copied: dict[str, Tensor] = field(default_factory=dict)  # the weights of the blocks that repeat another

    @property
    def weights(self) -> dict[str, Tensor]:
        return {self.names[node]: tensor for node, tensor in self.tensors.items() if node not in self.inputs}

    def require_sound_sizes(self, graph: Graph | None = None) -> None:
        """Raises TakenForFixed. `graph` is a later trace of the program, with the same placeholders."""
        ours = self.module.graph.find_nodes(op="placeholder")
        traced = (graph or self.module.graph).find_nodes(op="placeholder")[-len(ours) :]
        fakes = {self.names[node]: value(x) for node, x in zip(ours, traced, strict=True) if node in self.inputs}
        places = branched_on(list(fakes.values())) | pooled_over(graph or self.module.graph)
        sizes = {(name, axis): size for name, x in fakes.items() for axis, size in enumerate(x.shape)}
        if found := {axis: places[name] for axis, size in sizes.items() for name in symbols_of([size]) & places.keys()}:
            raise TakenForFixed(found)

    def written_memory(self) -> set[int]:
        return storages([written_by(node) for node in self.module.graph.nodes if node.target != aten.detach_.default])


class FlatCall(nn.Module):
    """A call as a function from tensors to tensors. Every other argument keeps the value that it had.

    With open sizes, each number of a grid is passed as a tensor of that length.
    """

    def __init__(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_open: bool = False) -> None:
        super().__init__()
        if isinstance(args, Tensor | Mapping):
            raise TypeError(f"args must be a tuple of the model's arguments, not a {type(args).__name__}")
        self.model = model
        arguments = _by_name(model, args, kwargs)
        leaves, spec = pytree.tree_flatten(list(arguments.values()))
        tensors = {name: x for name, x in _leaves(arguments).items() if isinstance(x, Tensor)}
        named, grids = iter(tensors), grid_sizes(arguments) if is_open else {}
        sources = [
            source
            for name, argument in arguments.items()
            for source in grids.get(name)
            or [next(named) if isinstance(x, Tensor) else None for x in pytree.tree_leaves(argument)]
        ]
        numbers = {name: x for name, x in zip(sources, leaves, strict=True) if name and name not in tensors}
        tensors = tensors | {name: torch.zeros(x, dtype=torch.bool, device="cpu") for name, x in numbers.items()}
        # One opaque object, so that torch.export does not take the arguments for the model's own tensors.
        self.given = _Arguments(arguments, tensors, numbers, leaves, sources, spec, list(kwargs), {})
        self.axes = open_axes(tensors) if is_open else set()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given, by_name = self.given, dict(zip(self.given.tensors, tensors, strict=True))

        def leaf(x: Any, name: str | None) -> Any:
            """A copy, since the model may write to an argument."""
            if name is None:
                return copy.deepcopy(x)
            return by_name[name].size(0) if name in given.numbers else by_name[name].clone()

        values = pytree.tree_unflatten(list(map(leaf, given.leaves, given.sources)), given.spec)
        count = len(values) - len(given.keywords)
        with KeepingSizesOpen() if any(symbols_of([x]) for x in tensors) else nullcontext():
            result = self.model(*values[:count], **dict(zip(given.keywords, values[count:], strict=True)))
        results = _leaves(result if isinstance(result, Mapping) else {"output": result})
        given.results = {name: x.dtype if isinstance(x, Tensor) else type(x) for name, x in results.items()}
        return tuple(x for x in results.values() if isinstance(x, Tensor))

    def remarks(self, open_grids: Collection[str]) -> Iterator[str]:
        given = self.given
        arguments = {name: x for name, x in given.by_name.items() if name not in open_grids}
        if baked := [f"{name}={textwrap.shorten(repr(x), 120)}" for name, x in _without_tensors(arguments)]:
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
    numbers: dict[str, int]  # of grids; they are among the tensors too
    leaves: list[Any]
    sources: list[str | None]  # for each leaf, the tensor that it comes from
    spec: pytree.TreeSpec
    keywords: list[str]
    results: dict[str, torch.dtype | type]  # of the last call


def real_results(call: FlatCall) -> tuple[Tensor, ...]:
    with running_as_written(), leaving_no_trace(call):
        return call(*call.given.tensors.values())


def capture_call(call: FlatCall, shares_blocks: bool) -> Program:
    """Captures a model, and leaves it as it was."""
    recorder = Recorder(call.model)
    blocks, makers = recorder.blocks if shares_blocks else [], TableMakers(call.model, recorder.blocks)
    watch = recorder if blocks else nullcontext()
    # A real call also fills the model's caches, which the trace would otherwise fill with fake tensors.
    with standing_in(blocks, recorder.around), standing_in(makers.modules, makers.note), watch:
        recorder.note_use(real_results(call))
    recorder.find_repeats()
    with running_as_written():
        if call.axes:
            with leaving_no_trace(call):
                makers.capture()
        tracing = Tracing(recorder.calls)
        with standing_in(blocks, tracing.around), standing_in(makers.modules, makers.around), leaving_no_trace(call):
            program = capture(call)
    program.calls = recorder.calls
    program.parameter_names = {id(x): name for name, x in call.model.named_parameters()}
    return program


def capture(call: FlatCall) -> Program:
    inputs = tuple(x.detach() for x in call.given.tensors.values())  # distinct, even if one is passed twice
    shapes = (as_dynamic_shapes(call.given.tensors, call.axes),) if call.axes else None
    try:
        exported = torch.export.export(call, inputs, dynamic_shapes=shapes, strict=False)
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
    arguments, taken = iter(call.given.tensors.items()), set[str]()
    for node, spec in zip(module.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            name, tensor = next(arguments)
            program.inputs.append(node)
        else:
            name, tensor = str(spec.target).removeprefix("model."), state[str(spec.target)]
            is_literal = all(user.target == aten.lift_fresh_copy.default for user in node.users)  # `torch.tensor(...)`
            if storages(node) & written and not is_literal:
                raise RewriteError(f"the model writes to its own {name}, and an ONNX graph keeps no state")
        program.names[node], program.tensors[node] = fresh(name, taken), tensor
        taken.add(program.names[node])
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
