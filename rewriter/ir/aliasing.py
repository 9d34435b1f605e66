"""Who writes to which memory, and which nodes may be moved or dropped."""

import operator
from collections.abc import Hashable, Iterable, Iterator
from functools import cache, cached_property
from typing import Any

import torch
from torch.fx import Graph, Node

from rewriter._torch import HigherOrderOperator, OpOverload, pytree
from rewriter._torch.operators import called_targets, schema
from rewriter._torch.tensors import storage_id
from rewriter.ir.nodes import arguments, aten, value

# By name, because they exist only once torch_npu is imported.
VENDOR_ATTENTION = ("npu.npu_fusion_attention.default", "npu.npu_fusion_attention_v3.default")
_NO_EFFECT = {operator.getitem, operator.add, operator.sub, operator.mul, operator.floordiv}  # items and sums of sizes
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


# Their schemas hide that they update their running statistics, if this argument is true.
_HIDDEN_WRITERS = {
    aten.batch_norm.default: "training",
    aten.native_batch_norm.default: "training",
    aten.instance_norm.default: "use_input_stats",
}


@cache
def _may_write(target: Any) -> bool:
    if isinstance(target, OpOverload):
        return schema(target).is_mutable or target in _HIDDEN_WRITERS
    return isinstance(target, HigherOrderOperator) and target.name() != "flex_attention"  # whose parts may not write


def written_by(node: Node) -> list[Node]:
    if node.op != "call_function" or not _may_write(node.target):
        return []
    if not isinstance(node.target, OpOverload):  # control flow or a Triton kernel, whose body is not seen
        return [arg for arg in node.all_input_nodes if storages(arg)]
    given = arguments(node)
    names = [a.name for a in schema(node.target).arguments if a.alias_info and a.alias_info.is_write]
    if node.target in _HIDDEN_WRITERS and given[_HIDDEN_WRITERS[node.target]]:
        names = ["running_mean", "running_var"]
    return [arg for arg in pytree.tree_leaves([given[name] for name in names]) if isinstance(arg, Node)]


def writes(graph: Graph) -> list[Node]:
    """Every node that may write to anything. Graphs are asked this often, so it does not walk them."""
    targets = filter(_may_write, called_targets(graph))
    return sorted(
        node for target in targets for node in graph.find_nodes(op="call_function", target=target, sort=False)
    )


def is_opaque(node: Node) -> bool:
    """Whether a call's effects are unknown: a change of autocast or grad mode, say, or control flow."""
    if node.op != "call_function" or isinstance(node.target, OpOverload) or node.target is operator.getitem:
        return False
    return not isinstance(value(node), _SYMBOLIC)


def is_pure(node: Node) -> bool:
    if node.target in _HIDDEN_WRITERS:
        return False
    if node.target == aten.scaled_dot_product_attention.default:  # torch takes it for random even without dropout
        return arguments(node)["dropout_p"] == 0
    if str(node.target) in VENDOR_ATTENTION:  # likewise
        return arguments(node)["keep_prob"] == 1
    return node.op == "call_function" and not (is_opaque(node) or node.is_impure())


def reshapes_in_place(graph: Graph) -> bool:
    """Whether a call such as `unsqueeze_` changes a tensor's shape, so that an earlier node no longer has its own."""
    targets = called_targets(graph) - {aten.detach_.default}
    return any(torch.Tag.inplace_view in getattr(target, "tags", ()) for target in targets)


def reads_by_offset(graph: Graph) -> bool:
    """Whether it matters to a call where in its storage a tensor begins."""
    return any(word in str(target) for target in called_targets(graph) for word in ("as_strided", "storage_offset"))


def between(first: Node, last: Node) -> Iterator[Node]:
    node = first.next
    while first is not last and node is not last:
        yield node
        node = node.next


def storages(arg: Any) -> set[int]:
    tensors = (x for x in pytree.tree_leaves(value(arg)) if isinstance(x, torch.Tensor))
    return {storage_id(x) for x in tensors if x.layout == torch.strided}


def is_view(node: Node) -> bool:
    """Whether a call's result shares memory with one of its operands."""
    return bool(storages(node) & storages(node.all_input_nodes))


class Memory:
    """The memory of one graph. All inputs count as one piece, since a caller may pass views of each other."""

    INPUTS = "inputs"

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    @cached_property
    def _inputs(self) -> set[int]:
        return storages([*self._graph.find_nodes(op="placeholder"), *self._graph.find_nodes(op="get_attr")])

    def of(self, nodes: Iterable[Node]) -> set[Hashable]:
        return {self.INPUTS if storage in self._inputs else storage for storage in storages(list(nodes))}

    def writes_to(self, nodes: Iterable[Node]) -> list[Node]:
        """Every node that may write to the memory of `nodes`."""
        candidates = writes(self._graph)
        memory = self.of(nodes) if candidates else set()
        return [node for node in candidates if memory & self.of(written_by(node))]


def written_inputs(graph: Graph) -> list[int]:
    """The positions of the inputs that the graph writes to."""
    written = storages([written_by(node) for node in writes(graph)])
    return [i for i, node in enumerate(graph.find_nodes(op="placeholder")) if storages(node) & written]


def same_value(a: Any, b: Any, depth: int = 6) -> bool:
    """Whether two arguments are one expression written twice, as `x[..., ::2]` often is."""

    def same(a: Any, b: Any, depth: int) -> bool:
        if isinstance(a, list | tuple) and isinstance(b, list | tuple):
            return len(a) == len(b) and all(same(x, y, depth) for x, y in zip(a, b, strict=True))
        if not (isinstance(a, Node) and isinstance(b, Node)):
            return type(a) is type(b) and a == b
        if a is not b and (a, b) not in known:
            known[a, b] = depth > 0 and _are_same_call(a, b) and same(_operands(a), _operands(b), depth - 1)
        return a is b or known[a, b]

    known: dict[tuple[Node, Node], bool] = {}
    return same(a, b, depth)


def _operands(node: Node) -> list[Any]:
    return [node.args, list(node.kwargs.items())]


def _are_same_call(a: Node, b: Node) -> bool:
    """Whether two calls give one value if they are given the same operands."""
    if a.target != b.target or not is_pure(a) or not a.all_input_nodes or "empty" in str(a.target):
        return False
    has_opaque = any(not isinstance(target, OpOverload) for target in called_targets(a.graph) - _NO_EFFECT)
    if has_opaque and any(map(is_opaque, between(*sorted([a, b])))):
        return False
    return not Memory(a.graph).writes_to([a, b, *a.all_input_nodes, *b.all_input_nodes])
