"""Who writes to which memory, and which nodes may be moved or dropped."""

import operator
from collections.abc import Hashable, Iterable, Iterator
from functools import cache, cached_property
from typing import Any

import torch
from torch.fx import Graph, Node

from rewriter.engine.nodes import arguments, aten, value
from rewriter.torch_internals import OpOverload, pytree, schema, storage_id

# By name, because they exist only once torch_npu is imported.
VENDOR_ATTENTION = ("npu.npu_fusion_attention.default", "npu.npu_fusion_attention_v3.default")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


@cache
def _is_mutable(target: Any) -> bool:
    return isinstance(target, OpOverload) and schema(target).is_mutable


def written_by(node: Node) -> list[Node]:
    if not isinstance(node.target, OpOverload) or not _is_mutable(node.target):
        return []
    given = arguments(node)
    written = [given[a.name] for a in schema(node.target).arguments if a.alias_info and a.alias_info.is_write]
    return [arg for arg in pytree.tree_leaves(written) if isinstance(arg, Node)]


def is_opaque(node: Node) -> bool:
    """Whether a call's effects are unknown: a change of autocast or grad mode, say, or control flow."""
    if node.op != "call_function" or isinstance(node.target, OpOverload) or node.target is operator.getitem:
        return False
    return not isinstance(value(node), _SYMBOLIC)


def is_pure(node: Node) -> bool:
    if node.target in (aten.batch_norm.default, aten.instance_norm.default):  # their schemas hide their writes
        return False
    if node.target == aten.scaled_dot_product_attention.default:  # torch takes it for random even without dropout
        return arguments(node)["dropout_p"] == 0
    if str(node.target) in VENDOR_ATTENTION:  # likewise
        return arguments(node)["keep_prob"] == 1
    return node.op == "call_function" and not (is_opaque(node) or node.is_impure())


def reshapes_in_place(graph: Graph) -> bool:
    """Whether a call such as `unsqueeze_` changes a tensor's shape, so that an earlier node no longer has its own."""
    targets = {node.target for node in graph.nodes} - {aten.detach_.default}
    return any(torch.Tag.inplace_view in getattr(target, "tags", ()) for target in targets)


def between(first: Node, last: Node) -> Iterator[Node]:
    node = first.next
    while first is not last and node is not last:
        yield node
        node = node.next


def storages(arg: Any) -> set[int]:
    tensors = (x for x in pytree.tree_leaves(value(arg)) if isinstance(x, torch.Tensor))
    return {storage_id(x) for x in tensors if x.layout == torch.strided}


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
        writes = [node for node in self._graph.nodes if _is_mutable(node.target)]
        memory = self.of(nodes) if writes else set()
        return [node for node in writes if memory & self.of(written_by(node))]


def written_inputs(graph: Graph) -> list[int]:
    """The positions of the inputs that the graph writes to."""
    written = storages([written_by(node) for node in graph.nodes])
    return [i for i, node in enumerate(graph.find_nodes(op="placeholder")) if storages(node) & written]


def same_value(a: Any, b: Any, depth: int = 6) -> bool:
    """Whether two arguments are one expression written twice, as `x[..., ::2]` often is."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(same_value(x, y, depth) for x, y in zip(a, b, strict=True))
    if not (isinstance(a, Node) and isinstance(b, Node)):
        return type(a) is type(b) and a == b
    return a is b or (
        depth > 0
        and a.target == b.target
        and is_pure(a)
        and bool(a.all_input_nodes)  # two calls of `empty` are two values
        and same_value([a.args, list(a.kwargs.items())], [b.args, list(b.kwargs.items())], depth - 1)
        and not any(map(is_opaque, between(*sorted([a, b]))))
        and not Memory(a.graph).writes_to([a, b, *a.all_input_nodes, *b.all_input_nodes])
    )
