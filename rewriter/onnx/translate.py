"""From an ATen graph to an ONNX model through torch.onnx. Weights stay inputs, so nothing reads or copies them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as ir_passes
from onnxscript import optimizer
from onnxscript.rewriter import rewrite
from onnxscript.rewriter.rules import common as ir_rules
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from rewriter._torch import pytree
from rewriter._torch.compilers import quiet_onnx_exporter
from rewriter._torch.tensors import branched_on, formula, size_hint, symbols_of
from rewriter.errors import RewriteError, summary
from rewriter.ir.edit import erase_unused, replace
from rewriter.ir.nodes import arguments, value
from rewriter.onnx.capture import FlatCall, Program, capture, fresh
from rewriter.onnx.sizes import Axis, as_dynamic_shapes
from rewriter.onnx.standard import OPSET, SDPA, standard_form
from rewriter.onnx.tables import Tables, fold_complex_tables
from rewriter.ops.op import Op

DOMAIN = "rewriter"


def translate(program: Program) -> ir.Model:
    functions = _Functions()
    with torch.no_grad(), quiet_onnx_exporter():
        model = _translate(program, functions, is_whole=True)
    for function in functions.by_body.values():
        model.functions[function.identifier()] = function
    return model


class _Functions:
    """Ops as ONNX functions. A body is the plain form, traced with one site's fixed sizes and constants."""

    def __init__(self) -> None:
        self.by_body: dict[tuple[Op, bytes], ir.Function] = {}
        self._by_site: dict[tuple[Op, str], ir.Function] = {}

    def form(self, op: Op, node: Node) -> Callable[..., Any]:
        given = list(value(arguments(node)).values())
        order: dict[str, int] = {}

        def size(x: Any) -> object:
            """Sites whose open sizes differ only in name share a body."""
            return f"open {order.setdefault(formula(x), len(order))}" if symbols_of([x]) else formula(x)

        site = op, repr(pytree.tree_map_only(Tensor, lambda x: (x.dtype, list(map(size, x.shape))), given))
        if not (function := self._by_site.get(site)):
            fakes = [x for x in pytree.tree_leaves(given) if isinstance(x, Tensor)]
            before, function = symbols_of(fakes), self._define(op, given)
            if symbols_of(fakes) == before:  # or else it holds for this site's sizes alone
                self._by_site[site] = function
        return partial(_call, function.name, value(node))

    def _define(self, op: Op, given: list[Any]) -> ir.Function:
        """An open size that the body depends on, as a loop's length does, becomes fixed at the site too."""

        def example(x: Tensor) -> Tensor:
            return torch.empty(list(map(size_hint, x.shape)), dtype=x.dtype, device="cpu")

        if any(isinstance(x, torch.SymInt | torch.SymFloat) for x in pytree.tree_leaves(given)):
            raise RewriteError(f"a constant of {op.name} depends on a size")
        call = FlatCall(op.plain, pytree.tree_map_only(Tensor, example, given), {})
        fakes = [x for x in pytree.tree_leaves(given) if isinstance(x, Tensor)]
        call.axes = _open_axes(dict(zip(call.given.tensors, fakes, strict=True)))
        branches = branched_on(value((program := capture(call)).inputs))
        for outer, inner in zip(fakes, value(program.inputs), strict=True):
            for size, in_the_body in zip(outer.shape, inner.shape, strict=True):
                if not (symbols := symbols_of([in_the_body])) or symbols & branches.keys():
                    int(size)
        graph = _translate(program, self).graph
        _inline_constants(graph, program.weights)
        for item in (*graph.inputs, *(output for node in graph for output in node.outputs)):
            item.shape = item.type = None  # so that sites of different sizes can share a body
        function = ir.Function(DOMAIN, op.name, graph=graph, attributes=())
        body = op, ir.serde.serialize_function(function).SerializeToString()
        function.name = fresh(op.name, [other.name for other in self.by_body.values()])
        return self.by_body.setdefault(body, function)


def _open_axes(fakes: Mapping[str, Tensor]) -> set[Axis]:
    return {(name, axis) for name, x in fakes.items() for axis, size in enumerate(x.shape) if symbols_of([size])}


def _call(name: str, result: Any, *args: Any) -> Any:
    fakes, spec = pytree.tree_flatten(result)
    tensors = [x for x in pytree.tree_leaves(args) if isinstance(x, Tensor)]
    traced = {formula(size): size for x in tensors for size in x.shape}  # the trace knows only its own sizes
    outputs = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{name}",
        tensors,
        dtypes=[x.dtype for x in fakes],
        shapes=[[traced.get(formula(size), size) for size in x.shape] for x in fakes],
        version=1,
    )
    return pytree.tree_unflatten([out.to(x.device) for out, x in zip(outputs, fakes, strict=True)], spec)


def _inline_constants(graph: ir.Graph, weights: dict[str, Tensor]) -> None:
    """A function has no initializers."""
    held = {item: item.const_value for item in graph.initializers.values()}
    held |= {item: as_onnx(weights[item.name]) for item in graph.inputs if item.name in weights}
    graph.initializers.clear()
    for item, tensor in held.items():
        constant = ir.node("Constant", [], {"value": tensor})
        graph.insert_before(graph[0], constant)
        item.replace_all_uses_with(constant.outputs[0])
        constant.outputs[0].name = item.name
        if item in graph.inputs:
            graph.inputs.remove(item)


def as_onnx(tensor: Tensor) -> ir.TensorProtocol:
    """Shares the tensor's memory. Like torch.onnx, it holds a complex number as two real ones."""
    return ir.tensor(torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach())


def _translate(program: Program, functions: _Functions, is_whole: bool = False) -> ir.Model:
    graph = program.module.graph
    _replace_ops(program, functions)
    fold_complex_tables(program)
    for node in [node for node in program.tensors if not node.users and node not in program.inputs]:
        del program.tensors[node], program.names[node]
        graph.erase_node(node)
    program.module.recompile()

    placeholders = graph.find_nodes(op="placeholder")
    fakes = {node.name: value(node) for node in placeholders}
    examples, shapes = (program.tensors[x].detach() for x in placeholders), as_dynamic_shapes(fakes, _open_axes(fakes))
    try:
        exported = torch.export.export(program.module, tuple(examples), dynamic_shapes=shapes if any(shapes) else None)
        converted = torch.onnx.export(exported, dynamo=True, opset_version=OPSET, optimize=False, verbose=False)
    except Exception as error:
        raise RewriteError(f"torch.onnx cannot translate the model: {summary(_first_cause(error))}") from error
    assert converted is not None
    if is_whole and converted.exported_program:
        program.require_sound_sizes(converted.exported_program.graph)
    model = converted.model
    _tidy(model)
    _name(model, [program.names[node] for node in placeholders], program.outputs)
    return model


def _replace_ops(program: Program, functions: _Functions) -> None:
    graph = program.module.graph
    erase_unused(graph.nodes)
    tables = Tables(program)
    forms = {}
    for node in graph.nodes:
        if (op := Op.of(node)) or node.target == SDPA:
            if has_free_unbacked_symbols(value(node.all_input_nodes)):
                raise RewriteError(
                    f"the sizes that {node.name} works on depend on data, which the export cannot follow"
                )
            forms[node] = standard_form(node, tables) or (op and functions.form(op, node))
    for node, form in forms.items():
        assert form is not None
        replace(node, form, *arguments(node).values())
    erase_unused(graph.nodes)


def _first_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _first_cause(error.__cause__)


def _tidy(model: ir.Model) -> None:
    """Exact clean-ups only. onnxscript's whole optimizer also fuses, and takes `x + 1e-8` for `x`."""
    optimizer.fold_constants(model)
    rewrite(model, [ir_rules.transpose_transpose_rule, ir_rules.no_op_transpose_rule])
    ir_passes.IdentityEliminationPass()(model)
    ir_passes.RemoveUnusedNodesPass()(model)
    ir_passes.ClearMetadataAndDocStringPass()(model)  # stack traces, with the paths of the user's machine


def _name(model: ir.Model, inputs: list[str], outputs: list[str]) -> None:
    graph, taken = model.graph, set(inputs)
    for item, name in zip(graph.inputs, inputs, strict=True):
        item.name = name
        item.metadata_props.clear()
    for index, (item, name) in enumerate(zip(list(graph.outputs), outputs, strict=True)):
        if item.producer() is None or item in graph.outputs[:index]:  # it has a name already
            graph.append(identity := ir.node("Identity", [item]))
            identity.outputs[0].type, identity.outputs[0].shape = item.type, item.shape
            item = graph.outputs[index] = identity.outputs[0]
        item.name = fresh(name, taken)
        taken.add(item.name)
    ir_passes.NameFixPass()(model)
