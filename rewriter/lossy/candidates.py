"""Finds the linears of a graph, and says why any of them cannot run in 8 bits."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from rewriter import ops
from rewriter._torch.tensors import is_ordinary
from rewriter.ir.aliasing import Memory
from rewriter.ir.edit import IN_AUTOCAST
from rewriter.ir.nodes import arguments, aten, axis_order, is_cast, is_reshape, same_shape, source_of, value
from rewriter.ir.refusal import require

_WIDTHS = range(16, 1 << 16)  # a narrower layer gains nothing, and a wider one could overflow int32
_MOVES = (aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.to.other, aten.type_as.default)
_SCALINGS = (aten.mul.Tensor, aten.div.Tensor, aten.dropout.default)


class Linear(NamedTuple):
    x: Node
    weight: Node
    bias: Node | None
    is_transposed: bool = False  # the weight is [in, out]
    gelu: bool = False

    @property
    def stored(self) -> tuple[Node, bool]:
        """The weight as the model holds it, before any cast or move, and whether that is transposed."""
        weight, is_transposed = self.weight, self.is_transposed
        while (is_turned := weight.target == aten.t.default or axis_order(weight) == [1, 0]) or (
            (weight.target in _MOVES and value(source_of(weight)).dtype == value(weight).dtype) or is_cast(weight)
        ):
            weight, is_transposed = source_of(weight), is_transposed != is_turned
        return weight, is_transposed

    @property
    def label(self) -> str:
        """That of the weight that it is made from; empty for a product of two activations."""
        pending = [self.weight]
        for node in pending:
            if node.meta.get("is_weight"):
                return node.meta.get("label") or node.name
            if len(pending) < 64 and not linears_of(node):
                pending += node.all_input_nodes
        return ""


def linears_of(node: Node) -> list[Linear]:
    """An MLP has two, and the second takes the first's result."""
    given: Any = list(arguments(node).values()) if node.target in _READ else None
    if node.target == ops.gelu_mlp.target and given[1] is not None:
        x, up, up_bias, down, down_bias = given
        first = Linear(x, up, up_bias, gelu=True)
        return [first] if down is None else [first, Linear(node, down, down_bias)]
    if node.target == ops.linear.target:
        return [Linear(*given)]
    if node.target == aten.addmm.default and given[3:] == [1, 1]:
        return [Linear(given[1], given[2], given[0], True)]
    if node.target in (aten.mm.default, aten.matmul.default) and value(given[1]).dim() == 2:
        return [Linear(given[0], given[1], None, True)]
    return []


_READ = (ops.gelu_mlp.target, ops.linear.target, aten.addmm.default, aten.mm.default, aten.matmul.default)


def adapters(graph: Graph) -> set[Node]:
    """The weights of two linears in a row, the first without a bias, whose result is added to another linear's."""
    found = set()
    for node in graph.nodes:
        for down in (x for x in linears_of(node) if x.bias is None and not x.gelu):
            for user in _reached(node):
                for up in linears_of(user)[:1]:
                    if any(_sums_linears(total, user) for total in _reached(user)):
                        found |= {down.stored[0], up.stored[0]}
    return found


def _only_scales(node: Node) -> bool:
    return is_cast(node) or is_reshape(node) or node.target in _SCALINGS


def _reached(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _reached(user) if _only_scales(user) else [user]


def _sums_linears(node: Node, besides: Node, depth: int = 8) -> bool:
    if depth and (_only_scales(node) or node.target in (aten.add.Tensor, aten.add_.Tensor)):
        return any(_sums_linears(arg, besides, depth - 1) for arg in node.all_input_nodes)
    return depth < 8 and node is not besides and bool(linears_of(node))


def require_suitable(node: Node, linear: Linear, of_adapters: set[Node]) -> None:
    weight, is_transposed = linear.stored
    operands = [x for x in (linear.x, weight, linear.bias) if x is not None]
    require(weight not in of_adapters, "it is a part of a low-rank adapter, such as LoRA")
    require(weight.meta.get("is_weight"), "its weight is computed on each call, as a quantized one is")
    require(all(is_ordinary(value(x)) for x in operands), "it has a sparse tensor or a tensor subclass")
    require(all(_is_a_working_float(value(x)) for x in operands), "it is not in fp16, bf16 or fp32")
    require(value(linear.x).dim() >= 2 and value(weight).dim() == 2, "it multiplies a vector")
    require(all(int(size) in _WIDTHS for size in value(weight).shape), "a width is not from 16 to 65,535")
    columns = [value(weight).size(int(is_transposed))]
    require(linear.bias is None or same_shape(value(linear.bias).shape, columns), "its bias is not one row")
    require(not node.meta.get(IN_AUTOCAST), "it is inside an autocast block that the region itself opens")
    is_written = any(weight in write.all_input_nodes for write in Memory(node.graph).writes_to([weight]))
    require(not is_written, "the block writes to its weight")


def _is_a_working_float(x: Any) -> bool:
    return x.is_floating_point() and x.element_size() in (2, 4)
