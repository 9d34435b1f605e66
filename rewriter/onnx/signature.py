"""The inputs and outputs of an exported model, as a runtime shows them."""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from rewriter._torch.tensors import formula, size_hint
from rewriter.ir.nodes import dtype_name, value
from rewriter.onnx.capture import Program

BATCH = "batch"


def declare(model: ir.Model, program: Program, numbers: Mapping[str, int]) -> Iterator[str]:
    """Names the open axes, and makes a grid's numbers optional inputs. Yields remarks."""
    graph = model.graph
    items, names, renamed = {item.name: item for item in graph.inputs}, dict[str, str](), dict[object, str]()
    described = []
    for node in (node for node in program.inputs if program.names[node] not in numbers):
        item, fake = items[name := program.names[node]], value(node)
        assert item.shape is not None
        sizes: list[int | str] = list(item.shape.dims)  # type: ignore[arg-type]
        for axis, size in enumerate(fake.shape):
            if isinstance(sizes[axis], int) or formula(size).isdecimal():
                sizes[axis] = size_hint(size)
                continue
            wish = BATCH if axis == 0 and fake.dim() > 1 and not names else f"{name}_{axis}"
            sizes[axis] = renamed[str(sizes[axis])] = names.setdefault(formula(size), wish)
        described.append((item, sizes, f"{name} {dtype_name(fake.dtype)}[{', '.join(map(str, sizes))}]"))
    outputs = set(graph.outputs)
    for item in (output for node in graph for output in node.outputs):
        if item in outputs and item.shape is not None:
            item.shape = ir.Shape([x if isinstance(x, int) else renamed.get(str(x)) for x in item.shape.dims])
        elif item.shape is not None and not item.shape.is_static():
            item.shape = None  # a wrong name for an inner size could make a runtime reuse the wrong memory
    for item, sizes, _ in described:
        item.shape = ir.Shape(sizes)
    if described:
        yield f"{'Inputs' if names else 'Input sizes are fixed'}: {', '.join(text for *_, text in described)}."
    if names:
        yield "The open sizes were traced as 2 or more, so code that treats a size of 1 apart is not in the file."
    if optional := [f"{name}={x}" for name, x in numbers.items() if _as_a_number(graph, items[name], x)]:
        yield f"For another grid, also give these int64 inputs: {', '.join(optional)}."


def _as_a_number(graph: ir.Graph, stand_in: ir.Value, default: int) -> bool:
    """The trace has had a tensor of that length."""
    name, is_used = stand_in.name, bool(stand_in.uses())
    graph.inputs.remove(stand_in)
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
        stand_in.replace_all_uses_with(tensor.outputs[0])
    return is_used
