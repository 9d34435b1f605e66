"""The inputs and outputs of an exported model, as a runtime shows them."""

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes import common as ir_passes

from rewriter._torch.tensors import formula, size_hint
from rewriter.ir.nodes import dtype_name, value
from rewriter.onnx.call import unique_name
from rewriter.onnx.capture import CapturedGraph

BATCH = "batch"


def declare_interface(model: ir.Model, captured: CapturedGraph, grid_sizes: Mapping[str, int]) -> Iterator[str]:
    """Names the outputs and the open axes, and makes a grid's numbers optional inputs. Yields remarks."""
    name_outputs(model, captured.outputs)
    graph = model.graph
    items = {item.name: item for item in graph.inputs}
    names: dict[str, str] = {}  # of the open axes, by their formula in the capture
    renamed: dict[str, str] = {}  # the same, by torch.onnx's name
    described = []
    for node in (node for node in captured.inputs if captured.names[node] not in grid_sizes):
        item, fake = items[name := captured.names[node]], value(node)
        assert item.shape is not None
        sizes: list[int | str] = list(item.shape.dims)  # type: ignore[arg-type]
        for axis, size in enumerate(fake.shape):
            if isinstance(sizes[axis], int) or formula(size).isdecimal():
                sizes[axis] = size_hint(size)
                continue
            axis_name = BATCH if axis == 0 and fake.dim() > 1 and not names else f"{name}_{axis}"
            sizes[axis] = renamed[str(sizes[axis])] = names.setdefault(formula(size), axis_name)
        item.shape = ir.Shape(sizes)
        described.append(f"{name} {dtype_name(fake.dtype)}[{', '.join(map(str, sizes))}]")
    for item in (output for node in graph for output in node.outputs):
        if item.is_graph_output() and item.shape is not None:
            item.shape = ir.Shape([x if isinstance(x, int) else renamed.get(str(x)) for x in item.shape.dims])
        elif item.shape is not None and not item.shape.is_static():
            item.shape = None  # a wrong name for an inner size could make a runtime reuse the wrong memory
    if described:
        yield f"{'Inputs' if names else 'Input sizes are fixed'}: {', '.join(described)}."
    if names:
        yield "The open sizes were traced as 2 or more, so code that treats a size of 1 apart is not in the file."
    if optional := [f"{name}={x}" for name, x in grid_sizes.items() if _make_int_input(graph, items[name], x)]:
        yield f"For another grid, also give these int64 inputs: {', '.join(optional)}."


def name_outputs(model: ir.Model, names: Sequence[str]) -> None:
    """Afterwards each value of the model has a name of its own."""
    graph = model.graph
    taken = {item.name for item in graph.inputs}
    for index, (item, name) in enumerate(zip(list(graph.outputs), names, strict=True)):
        if item.producer() is None or item in graph.outputs[:index]:  # it has a name already
            graph.append(identity := ir.node("Identity", [item]))
            identity.outputs[0].type, identity.outputs[0].shape = item.type, item.shape
            item = graph.outputs[index] = identity.outputs[0]
        item.name = unique_name(name, taken)
        taken.add(item.name)
    ir_passes.NameFixPass()(model)


def _make_int_input(graph: ir.Graph, placeholder: ir.Value, default: int) -> bool:
    """Replaces the tensor whose length stood for a number by an optional int64 input. Returns whether it is used."""
    name, is_used = placeholder.name, bool(placeholder.uses())
    graph.inputs.remove(placeholder)
    if is_used:
        number = ir.val(name, ir.DataType.INT64, [], const_value=ir.tensor(default, ir.DataType.INT64, name))
        graph.inputs.append(number)
        graph.register_initializer(number)
        one = ir.node("Constant", [], {"value_ints": [1]})
        length = ir.node("Reshape", [number, one.outputs[0]])
        tensor = ir.node("ConstantOfShape", [length.outputs[0]], {"value": ir.tensor([False], ir.DataType.BOOL)})
        for step, node in enumerate([one, length, tensor]):
            node.outputs[0].name = f"{name}.{step}"
        graph.insert_before(graph[0], [one, length, tensor])
        placeholder.replace_all_uses_with(tensor.outputs[0])
    return is_used
