"""Puts the weights into an ONNX model, and the model into a file."""

from collections.abc import Mapping
from pathlib import Path

import onnx
import onnx_ir as ir
from torch import Tensor

from rewriter.errors import RewriteError, summary
from rewriter.onnx.standard import IR_VERSION
from rewriter.onnx.translate import as_onnx


def save(model: ir.Model, weights: Mapping[str, Tensor], path: Path, external_bytes: int) -> list[str]:
    """`weights` are inputs of the model so far. Those that have no values stay inputs."""
    graph, remarks = model.graph, []
    held = {name: tensor for name, tensor in weights.items() if not tensor.is_meta}
    inputs = list(graph.inputs)
    graph.inputs.clear()
    for item in inputs:
        if item.name in held:
            item.const_value = as_onnx(held[item.name])
            graph.register_initializer(item)
        else:
            graph.inputs.append(item)
    if absent := len(weights) - len(held):
        remarks.append(f"The file is for review: {absent} weights and tables on the meta device became inputs.")

    if any(item.dtype == ir.DataType.BFLOAT16 for node in graph for item in node.outputs):
        remarks.insert(0, "It computes in bf16, which onnxruntime cannot load on a CPU; for that, export in fp32.")

    model.ir_version = IR_VERSION
    size = sum(item.const_value.nbytes for item in graph.initializers.values() if item.const_value is not None)
    data = f"{path.name}.data" if size >= external_bytes else None
    ir.save(model, path, format="protobuf", external_data=data)
    if data:
        remarks.append(f"The weights are in {data}, which must stay beside {path.name}.")
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError as error:
        raise RewriteError(f"the exported model fails onnx.checker: {summary(error)}") from error
    return remarks
