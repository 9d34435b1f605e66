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
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from rewriter._torch import pytree
from rewriter._torch.compilers import quiet_onnx_exporter
from rewriter._torch.tensors import formula, size_hint, specialized_symbols, symbols_of
from rewriter.errors import RewriteError, summary
from rewriter.ir.edit import erase_unused, replace
from rewriter.ir.nodes import arguments, value
from rewriter.onnx.call import FlatCall, unique_name
from rewriter.onnx.capture import CapturedGraph, capture
from rewriter.onnx.interface import name_outputs
from rewriter.onnx.sizes import Axis, dynamic_shapes
from rewriter.onnx.standard import OPSET, SDPA, standard_form
from rewriter.onnx.tables import Tables, fold_complex_tables
from rewriter.ops.op import Op

DOMAIN = "rewriter"


def translate(captured: CapturedGraph) -> ir.Model:
    functions = _Functions()
    with torch.no_grad(), quiet_onnx_exporter():
        model, retraced = _translate(captured, functions)
    captured.check_dynamic_axes(retraced)
    captured.check_dynamic_axes(captured.module.graph)  # the rules and the ops' bodies have added guards
    for function in functions.by_body.values():
        model.functions[function.identifier()] = function
    return model


class _Functions:
    """Ops as ONNX functions. A body is the plain form, traced with one site's fixed sizes and constants."""

    def __init__(self) -> None:
        self.by_body: dict[tuple[Op, bytes], ir.Function] = {}
        self._by_site: dict[tuple[Op, str], ir.Function] = {}

    def form(self, op: Op, node: Node) -> Callable[..., Any]:
        """A function of the node's arguments that calls the op's ONNX function."""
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
        """Translates the op's plain form. A size that it is specialized on, as by a loop, is fixed at the site too."""

        def example(x: Tensor) -> Tensor:
            return torch.empty(list(map(size_hint, x.shape)), dtype=x.dtype, device="cpu")

        if any(isinstance(x, torch.SymInt | torch.SymFloat) for x in pytree.tree_leaves(given)):
            raise RewriteError(f"a constant of {op.name} depends on a size")
        call = FlatCall(op.plain, pytree.tree_map_only(Tensor, example, given), {})
        fakes = [x for x in pytree.tree_leaves(given) if isinstance(x, Tensor)]
        call.dynamic_axes = _dynamic_axes(dict(zip(call.signature.tensors, fakes, strict=True)))
        specialized = specialized_symbols(value((captured := capture(call)).inputs))
        for outer, inner in zip(fakes, value(captured.inputs), strict=True):
            for size, in_the_body in zip(outer.shape, inner.shape, strict=True):
                if not (symbols := symbols_of([in_the_body])) or symbols & specialized.keys():
                    int(size)  # a guard
        model, _ = _translate(captured, self)
        name_outputs(model, captured.outputs)
        _inline_constants(graph := model.graph, captured.weights)
        for item in (*graph.inputs, *(output for node in graph for output in node.outputs)):
            item.shape = item.type = None  # so that sites of different sizes can share a body
        function = ir.Function(DOMAIN, op.name, graph=graph, attributes=())
        body = op, ir.serde.serialize_function(function).SerializeToString()
        function.name = unique_name(op.name, [other.name for other in self.by_body.values()])
        return self.by_body.setdefault(body, function)


def _dynamic_axes(fakes: Mapping[str, Tensor]) -> set[Axis]:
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
    """Turns tables into Constant nodes, since a function has no initializers."""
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


def _translate(captured: CapturedGraph, functions: _Functions) -> tuple[ir.Model, Graph]:
    """The model, and torch.onnx's own trace of the graph."""
    graph = captured.module.graph
    _replace_ops(captured, functions)
    fold_complex_tables(captured)
    for node in [node for node in captured.tensors if not node.users and node not in captured.inputs]:
        del captured.tensors[node], captured.names[node]
        graph.erase_node(node)
    captured.module.recompile()

    placeholders = graph.find_nodes(op="placeholder")
    fakes = {node.name: value(node) for node in placeholders}
    examples, shapes = (captured.tensors[x].detach() for x in placeholders), dynamic_shapes(fakes, _dynamic_axes(fakes))
    try:
        exported = torch.export.export(captured.module, tuple(examples), dynamic_shapes=shapes if any(shapes) else None)
        converted = torch.onnx.export(exported, dynamo=True, opset_version=OPSET, optimize=False, verbose=False)
    except Exception as error:
        raise RewriteError(f"torch.onnx cannot translate the model: {summary(_first_cause(error))}") from error
    assert converted and converted.exported_program
    _simplify(model := converted.model)
    for item, node in zip(model.graph.inputs, placeholders, strict=True):
        item.name = captured.names[node]
        item.metadata_props.clear()
    return model, converted.exported_program.graph


def _replace_ops(captured: CapturedGraph, functions: _Functions) -> None:
    graph = captured.module.graph
    erase_unused(graph.nodes)
    tables = Tables(captured)
    forms = {}  # all are chosen first, since the tables know only the graph as it is
    for node in graph.nodes:
        if (op := Op.of(node)) or node.target == SDPA:
            if has_free_unbacked_symbols(value(node.all_input_nodes)):
                raise RewriteError(f"the sizes at {node.name} depend on data, which the export cannot follow")
            forms[node] = standard_form(node, tables) or (op and functions.form(op, node))
    for node, form in forms.items():
        assert form is not None
        replace(node, form, *arguments(node).values())
    erase_unused(graph.nodes)


def _first_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _first_cause(error.__cause__)


def _simplify(model: ir.Model) -> None:
    """Exact clean-ups only. onnxscript's whole optimizer also fuses, and takes `x + 1e-8` for `x`."""
    optimizer.fold_constants(model)
    rewrite(model, [ir_rules.transpose_transpose_rule, ir_rules.no_op_transpose_rule])
    ir_passes.IdentityEliminationPass()(model)
    ir_passes.RemoveUnusedNodesPass()(model)
    ir_passes.ClearMetadataAndDocStringPass()(model)  # stack traces, with the paths of the user's machine
