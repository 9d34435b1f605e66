"""Gives each repeated block of an ONNX graph its copy of the nodes of the block that was translated."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as ir_passes

from rewriter.onnx.capture import Program
from rewriter.onnx.repeats import DOMAIN, REPEAT


def expand_repeats(model: ir.Model, program: Program) -> None:
    """Afterwards the copies' weights are inputs of the model too, and `program.copied` has their values."""
    graph = model.graph
    by_name = {item.name: item for item in graph.inputs}
    inputs = {id(tensor): by_name[name] for name, tensor in program.weights.items()}
    bodies: dict[object, list[ir.Node]] = {}
    for node in [node for node in graph if (node.domain, node.op_type) == (DOMAIN, REPEAT)]:
        call = program.calls[node.attributes["call"].as_int()]
        assert call.template
        count = (len(node.inputs) - len(node.outputs)) // 2
        given: list[Any] = list(node.inputs)
        results, values = (
            given[count : len(given) - count],
            dict(zip(given[:count], given[len(given) - count :], strict=True)),
        )
        for old, new in zip(call.template.weights, call.weights, strict=True):
            if like := inputs.get(id(old)):
                name = program.parameter_names[id(new)]
                values[like], program.copied[name] = ir.Value(name=name, type=like.type, shape=like.shape), new
                graph.inputs.append(values[like])
        if call.template not in bodies:
            bodies[call.template] = _between(graph, set(values), set(results))
        graph.insert_before(node, list(_copied(bodies[call.template], values)))
        for output, result in zip(node.outputs, results, strict=True):
            output.replace_all_uses_with(_take_name(values.get(result, result), output), replace_graph_outputs=True)
        graph.remove(node, safe=True)
    for node in [node for node in graph if node.domain == DOMAIN]:
        node.domain, node.op_type = "", "Identity"
        node.attributes.clear()
    graph.opset_imports.pop(DOMAIN, None)
    if bodies:
        ir_passes.NameFixPass()(model)
        ir_passes.IdentityEliminationPass()(model)
        ir_passes.RemoveUnusedNodesPass()(model)
        for item in [item for item in graph.inputs if item.name in program.copied and not item.uses()]:
            graph.inputs.remove(item)
            del program.copied[str(item.name)]


def _take_name(new: ir.Value, old: ir.Value) -> ir.Value:
    if old.is_graph_output():
        new.name = old.name
    return new


def _between(graph: ir.Graph, sources: set[ir.Value | None], results: set[ir.Value | None]) -> list[ir.Node]:
    """The nodes that lead from the sources to the results. What blocks share, such as a table, is not among them."""
    downstream = []
    for node in graph:
        if not sources.isdisjoint(_reads(node)):
            downstream.append(node)
            sources |= set(node.outputs)
    body = []
    for node in reversed(downstream):
        if not results.isdisjoint(node.outputs):
            body.append(node)
            results |= set(node.inputs)
    return body[::-1]


def _reads(node: ir.Node) -> list[ir.Value]:
    if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
        raise NotImplementedError("a block beside control flow cannot be copied")
    return [item for item in node.inputs if item]


def _copied(body: list[ir.Node], values: dict[ir.Value | None, ir.Value | None]) -> Iterator[ir.Node]:
    for old in body:
        outputs = [ir.Value(type=item.type, shape=item.shape) for item in old.outputs]
        inputs = [values.get(item, item) for item in old.inputs]
        values.update(zip(old.outputs, outputs, strict=True))
        yield ir.Node(
            old.domain, old.op_type, inputs, list(old.attributes.values()), overload=old.overload, outputs=outputs
        )
