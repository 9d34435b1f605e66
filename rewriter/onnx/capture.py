"""Captures a call as one ATen graph, whose placeholders are all named tensors."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind
from torch.fx import Graph, GraphModule, Node

from rewriter._torch.operators import METADATA_ASSERTION
from rewriter._torch.tensors import specialized_symbols, symbols_of
from rewriter.errors import RewriteError, summary
from rewriter.ir.aliasing import storages, writes, written_by
from rewriter.ir.nodes import aten, value
from rewriter.numerics.dry_run import leaving_no_trace
from rewriter.onnx.call import FlatCall, unique_name
from rewriter.onnx.repeats import BlockCall, BlockRecorder, BlockTracer, intercepting
from rewriter.onnx.sizes import Axis, TableModules, dynamic_shapes, window_symbols
from rewriter.runtime.region import running_as_written


@dataclass
class SpecializationError(Exception):
    """The graph may be wrong for other sizes of some dynamic axes."""

    causes: dict[Axis, str]  # for each, the line or operator that decides on it


@dataclass
class CapturedGraph:
    module: GraphModule
    tensors: dict[Node, Tensor]  # the value of each placeholder
    names: dict[Node, str]
    inputs: list[Node]  # the placeholders that the caller fills; the others are weights and tables
    outputs: list[str]

    @property
    def weights(self) -> dict[str, Tensor]:
        return {self.names[node]: tensor for node, tensor in self.tensors.items() if node not in self.inputs}

    def check_dynamic_axes(self, graph: Graph) -> None:
        """Raises SpecializationError. `graph` is this one, or a later trace of it with the same placeholders."""
        ours = self.module.graph.find_nodes(op="placeholder")
        traced = graph.find_nodes(op="placeholder")[-len(ours) :]
        fakes = {self.names[node]: value(x) for node, x in zip(ours, traced, strict=True) if node in self.inputs}
        causes = specialized_symbols(list(fakes.values())) | window_symbols(graph)
        sizes = {(name, axis): size for name, x in fakes.items() for axis, size in enumerate(x.shape)}
        if found := {axis: causes[name] for axis, size in sizes.items() for name in symbols_of([size]) & causes.keys()}:
            raise SpecializationError(found)


def written_memory(graph: Graph) -> set[int]:
    return storages([written_by(node) for node in writes(graph) if node.target != aten.detach_.default])


def run_eagerly(call: FlatCall) -> tuple[Tensor, ...]:
    with running_as_written(), leaving_no_trace(call):
        return call(*call.signature.tensors.values())


def capture_model(call: FlatCall, shares_blocks: bool) -> tuple[CapturedGraph, list[BlockCall]]:
    """Captures a model, and leaves it as it was."""
    recorder = BlockRecorder(call.model)
    blocks = recorder.blocks if shares_blocks else []
    tables = TableModules(call.model, recorder.blocks)
    recording = recorder if blocks else nullcontext()
    # A real call also fills the model's caches, which the trace would otherwise fill with fake tensors.
    with intercepting(blocks, recorder.record), intercepting(tables.modules, tables.record), recording:
        recorder.note_use(run_eagerly(call))
    recorder.find_repeats()
    with running_as_written():
        if call.dynamic_axes:
            with leaving_no_trace(call):
                tables.capture()
        tracer = BlockTracer(recorder.calls)
        with intercepting(blocks, tracer.trace), intercepting(tables.modules, tables.trace), leaving_no_trace(call):
            return capture(call), recorder.calls


def capture(call: FlatCall) -> CapturedGraph:
    tensors = call.signature.tensors
    inputs = tuple(x.detach() for x in tensors.values())  # distinct, even if one is passed twice
    shapes = (dynamic_shapes(tensors, call.dynamic_axes),) if call.dynamic_axes else None
    try:
        exported = torch.export.export(call, inputs, dynamic_shapes=shapes, strict=False)
    except Exception as error:
        raise RewriteError(f"ONNX needs the model as one graph, and torch.export failed: {summary(error)}") from error
    outputs = [name for name, kind in call.signature.results.items() if isinstance(kind, torch.dtype)]
    if not outputs:
        raise RewriteError("the model returns no tensor, so there is nothing to export")
    # A module of its own, without the hooks that tie a graph to its signature.
    module = GraphModule(exported.graph_module, exported.graph)
    for node in module.graph.find_nodes(op="call_function", target=METADATA_ASSERTION):
        module.graph.erase_node(node)  # the rules would take it for another user of the tensor

    captured = CapturedGraph(module, {}, {}, [], outputs)
    state, written = {**exported.state_dict, **exported.constants}, written_memory(module.graph)
    arguments = iter(tensors.items())
    for node, spec in zip(module.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            name, tensor = next(arguments)
            captured.inputs.append(node)
        else:
            name, tensor = str(spec.target).removeprefix("model."), state[str(spec.target)]
            is_literal = all(user.target == aten.lift_fresh_copy.default for user in node.users)  # `torch.tensor(...)`
            if storages(node) & written and not is_literal:
                raise RewriteError(f"the model writes to its own {name}, and an ONNX graph keeps no state")
        captured.names[node], captured.tensors[node] = unique_name(name, captured.names.values()), tensor
    return captured
