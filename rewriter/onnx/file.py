"""Puts the weights into an ONNX model, and the model into a file."""

from collections.abc import Mapping
from pathlib import Path

import onnx
import onnx_ir as ir
from torch import Tensor

from rewriter.errors import RewriteError, summary
from rewriter.onnx.standard import IR_VERSION
from rewriter.onnx.translate import as_onnx

EXTERNAL_DATA_BYTES = 1 << 30  # well below the 2 GB that one protobuf message can hold


def save(model: ir.Model, weights: Mapping[str, Tensor], path: Path) -> list[str]:
    """Returns remarks. `weights` are inputs of the model so far; those that are used and have no values stay so."""
    graph, remarks = model.graph, []
    if any(x.dtype == ir.DataType.BFLOAT16 for node in graph for x in node.outputs):
        remarks.append("It computes in bf16, which onnxruntime cannot load on a CPU; for that, export in fp32.")
    absent = 0
    for item, tensor in [(x, weights[str(x.name)]) for x in graph.inputs if x.name in weights]:
        if item.uses() and tensor.is_meta:
            absent += 1
            continue
        graph.inputs.remove(item)
        if item.uses():
            item.const_value = as_onnx(tensor)
            graph.register_initializer(item)
    if absent:
        remarks.append(f"The file is for review: {absent} weights and tables on the meta device became inputs.")

    model.ir_version = IR_VERSION
    size = sum(item.const_value.nbytes for item in graph.initializers.values() if item.const_value is not None)
    data = f"{path.name}.data" if size >= EXTERNAL_DATA_BYTES else None
    ir.save(model, path, format="protobuf", external_data=data)
    if data:
        remarks.append(f"The weights are in {data}, which must stay beside {path.name}.")
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError as error:
        raise RewriteError(f"the exported model fails onnx.checker: {summary(error)}") from error
    return remarks
