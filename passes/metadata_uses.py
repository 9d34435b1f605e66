"""Asking for a tensor's size or dtype is no use of its values, so it must not keep the tensor from fusing."""

from torch import SymInt
from torch.fx import Node

from rewriter.extend import Pass, Stage, Unit, aten, is_tensor, value


def _metadata_uses(unit: Unit) -> None:
    first: dict[str, tuple[Node, int]] = {}
    for node in unit.graph.nodes:
        if node.target == aten.sym_size.int:
            node.args = first.get(str(value(node)), node.args)
        elif node.target == aten.type_as.default and value(node).device == value(node.args[0]).device:
            node.target, node.args = aten.to.dtype, (node.args[0], value(node).dtype)
        if is_tensor(node):
            for axis, size in enumerate(value(node).shape):
                if isinstance(size, SymInt):
                    first.setdefault(str(size), (node, axis))


metadata_uses = Pass("metadata_uses", Stage.NORMALIZE, _metadata_uses)
