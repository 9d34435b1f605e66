"""From an ATen graph to an ONNX model through torch.onnx. Weights stay inputs, so nothing reads or copies them."""

from collections.abc import Callable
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

from rewriter.engine.edit import erase_unused, replace
from rewriter.engine.nodes import arguments, value
from rewriter.errors import RewriteError, summary
from rewriter.onnx.capture import FlatCall, Program, capture, fresh
from rewriter.onnx.standard import OPSET, SDPA, standard_form
from rewriter.onnx.tables import Tables, fold_complex_tables
from rewriter.ops.op import Op
from rewriter.torch_internals import pytree
from rewriter.torch_internals.compilers import quiet_onnx_exporter

DOMAIN = "rewriter"


def translate(program: Program) -> ir.Model:
    functions = _Functions()
    with torch.no_grad(), quiet_onnx_exporter():
        model = _translate(program, functions)
    for function in functions.by_body.values():
        model.functions[function.identifier()] = function
    return model


class _Functions:
    """Ops as ONNX functions. A body is the plain form, traced with one site's sizes and constants."""

    def __init__(self) -> None:
        self.by_body: dict[tuple[Op, bytes], ir.Function] = {}
        self._by_site: dict[tuple[Op, str], ir.Function] = {}

    def form(self, op: Op, node: Node) -> Callable[..., Any]:
        given = list(value(arguments(node)).values())
        site = op, repr(pytree.tree_map_only(Tensor, lambda x: (x.dtype, x.shape), given))
        if site not in self._by_site:
            self._by_site[site] = self._define(op, given)
        return partial(_call, self._by_site[site].name, value(node))

    def _define(self, op: Op, given: list[Any]) -> ir.Function:
        examples = pytree.tree_map_only(Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="cpu"), given)
        program = capture(FlatCall(op.plain, examples, {}))
        graph = _translate(program, self).graph
        _inline_constants(graph, program.weights)
        for item in (*graph.inputs, *(output for node in graph for output in node.outputs)):
            item.shape = item.type = None  # so that sites of different sizes can share a body
        function = ir.Function(DOMAIN, op.name, graph=graph, attributes=())
        body = op, ir.serde.serialize_function(function).SerializeToString()
        function.name = fresh(op.name, [other.name for other in self.by_body.values()])
        return self.by_body.setdefault(body, function)


def _call(name: str, result: Any, *args: Any) -> Any:
    fakes, spec = pytree.tree_flatten(result)
    outputs = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{name}",
        [x for x in pytree.tree_leaves(args) if isinstance(x, Tensor)],
        dtypes=[x.dtype for x in fakes],
        shapes=[x.shape for x in fakes],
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


def _translate(program: Program, functions: _Functions) -> ir.Model:
    graph = program.module.graph
    _replace_ops(program, functions)
    fold_complex_tables(program)
    for node in [node for node in program.tensors if not node.users and node not in program.inputs]:
        del program.tensors[node], program.names[node]
        graph.erase_node(node)
    program.module.recompile()

    placeholders = graph.find_nodes(op="placeholder")
    try:
        exported = torch.export.export(program.module, tuple(program.tensors[x].detach() for x in placeholders))
        converted = torch.onnx.export(exported, dynamo=True, opset_version=OPSET, optimize=False, verbose=False)
    except Exception as error:
        raise RewriteError(f"torch.onnx cannot translate the model: {summary(_first_cause(error))}") from error
    assert converted is not None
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
            if not all(map(_is_static, value(node.all_input_nodes))):
                raise RewriteError(f"the sizes that {node.name} works on depend on data, and ONNX needs them fixed")
            forms[node] = standard_form(node, tables) or (op and functions.form(op, node))
    for node, form in forms.items():
        assert form is not None
        replace(node, form, *arguments(node).values())
    erase_unused(graph.nodes)


def _is_static(fake: Any) -> bool:
    return isinstance(fake, Tensor) and all(isinstance(size, int) for size in fake.shape)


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
