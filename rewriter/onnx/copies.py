"""Gives each repeated block of an ONNX graph its copy of the nodes of the block that was translated."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as ir_passes
from torch import Tensor, nn

from rewriter.onnx.repeats import DOMAIN, REPEAT, BlockCall


def expand_repeats(
    model: ir.Model, weights: Mapping[str, Tensor], calls: Sequence[BlockCall], module: nn.Module
) -> dict[str, Tensor]:
    """Returns the copies' weights, which are then inputs of the model like the other `weights`."""
    graph = model.graph
    inputs = {id(weights[str(x.name)]): x for x in graph.inputs if x.name in weights}
    names = {id(x): name for name, x in module.named_parameters()}
    added: dict[str, Tensor] = {}
    bodies: dict[BlockCall, list[ir.Node]] = {}
    for node in [node for node in graph if (node.domain, node.op_type) == (DOMAIN, REPEAT)]:
        call = calls[node.attributes["call"].as_int()]
        assert call.template
        operands: list[Any] = list(node.inputs)  # the template's arguments, its results, and the copy's arguments
        start = (len(operands) - len(node.outputs)) // 2
        end = start + len(node.outputs)
        results, copies = operands[start:end], dict(zip(operands[:start], operands[end:], strict=True))
        for old, new in zip(call.template.weights, call.weights, strict=True):
            if like := inputs.get(id(old)):
                added[name := names[id(new)]] = new
                copies[like] = ir.Value(name=name, type=like.type, shape=like.shape)
                graph.inputs.append(copies[like])
        if call.template not in bodies:
            bodies[call.template] = _between(graph, set(copies), set(results))
        graph.insert_before(node, list(_copy(bodies[call.template], copies)))
        outputs = [copies.get(x, x) for x in results]
        ir.convenience.replace_all_uses_with(node.outputs, outputs, replace_graph_outputs=True)
        graph.remove(node, safe=True)
    for mark in [node for node in graph if node.domain == DOMAIN]:
        mark.domain, mark.op_type = "", "Identity"
        mark.attributes.clear()
    graph.opset_imports.pop(DOMAIN, None)
    ir_passes.IdentityEliminationPass()(model)
    ir_passes.RemoveUnusedNodesPass()(model)
    return added


def _between(graph: ir.Graph, sources: set[ir.Value | None], results: set[ir.Value | None]) -> list[ir.Node]:
    """The nodes that lead from the sources to the results. What blocks share, such as a table, is not among them."""
    downstream = []
    for node in graph:
        if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
            raise NotImplementedError("a block beside control flow cannot be copied")
        if not sources.isdisjoint(node.inputs):
            downstream.append(node)
            sources |= set(node.outputs)
    body = []
    for node in reversed(downstream):
        if not results.isdisjoint(node.outputs):
            body.append(node)
            results |= set(node.inputs)
    return body[::-1]


def _copy(body: list[ir.Node], copies: dict[ir.Value | None, ir.Value | None]) -> Iterator[ir.Node]:
    for old in body:
        inputs = [copies.get(x, x) for x in old.inputs]
        outputs = [ir.Value(type=x.type, shape=x.shape) for x in old.outputs]
        copies.update(zip(old.outputs, outputs, strict=True))
        yield ir.Node(old.domain, old.op_type, inputs, old.attributes.values(), overload=old.overload, outputs=outputs)
