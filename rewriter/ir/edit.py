"""Changes to a graph. New code is written as ordinary PyTorch, traced on fake tensors and spliced in."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.fx.node import map_arg

from rewriter._torch import OpOverload, pytree
from rewriter._torch.tensors import fake_mode, symbolically
from rewriter.ir.aliasing import is_pure, storages, written_inputs
from rewriter.ir.nodes import aten, dtype_name, same_shape, same_size, source_of, value
from rewriter.ir.refusal import require

ORIGIN = "origin"  # in a node's `meta`: the name of the normalized graph's node whose value it has
IN_AUTOCAST = "in_autocast"  # in `meta`: the graph itself has changed the autocast state around this node
KERNEL = "kernel"  # in `meta`: the name of the kernel that this node is a part of
RECORDED = "recorded"  # in `meta`: the position of the call that this node came of, in a replayed recording
SDPA_CHOICE = "sdpa_choice"  # in `meta`: the kernels that the model allows this attention
SITES = "sites"  # in `meta`: the site that this op's node is, and then the earlier ones that it has taken in
WITHIN = "within"  # in `meta`: the sites in whose kernels or plain forms this node was written, the outermost first
_PROVENANCE = ("stack_trace", "nn_module_stack", KERNEL, WITHIN, SDPA_CHOICE, RECORDED)


def trace(function: Callable[..., Any], fakes: Sequence[Any]) -> GraphModule:
    """Traces above the dispatcher, where `linear`, `layer_norm`, SDPA and the ops are still whole."""
    with fake_mode(fakes):
        return make_fx(lambda *inputs: function(*inputs), pre_dispatch=True)(*fakes)


def emit(before: Node, function: Callable[..., Any], *args: Any) -> tuple[Any, list[Node]]:
    """Inserts `function(*args)`, where arguments may be or hold nodes. Returns its result and the new nodes."""
    require(not before.meta.get(IN_AUTOCAST), "it is inside an autocast block that the region itself opens")
    inputs: dict[Node, None] = {}
    map_arg(args, inputs.setdefault)

    def on_fakes(*fakes: Any, copied: Sequence[int] = ()) -> Any:
        given = [x.clone() if position in copied else x for position, x in enumerate(fakes)]
        return function(*map_arg(args, dict(zip(inputs, given, strict=True)).__getitem__))

    traced = trace(on_fakes, value(list(inputs)))
    if before.meta.get(KERNEL) and (written := written_inputs(traced.graph)):  # its op leaves its arguments alone
        traced = trace(partial(on_fakes, copied=written), value(list(inputs)))
    for cast in traced.graph.find_nodes(op="call_function", target=aten.to.dtype):
        if storages(cast) == storages(source_of(cast)):  # a cast to the dtype that it has already
            cast.replace_all_uses_with(source_of(cast))
    traced.graph.eliminate_dead_code()
    require(not traced.graph.find_nodes(op="get_attr"), "the replacement holds a constant tensor")
    copies = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
    with before.graph.inserting_before(before):
        result = before.graph.graph_copy(traced.graph, copies)
    added = [node for node in copies.values() if node not in inputs]
    for node in added:
        node.meta.update({key: before.meta[key] for key in _PROVENANCE if key in before.meta})
    return result, added


def replace(old: Node, function: Callable[..., Any], *args: Any) -> list[Node]:
    """Puts `function(*args)` in the place of `old`, or refuses and leaves the graph as it was."""
    if isinstance(value(old), Tensor):
        return replace_all([old], old, lambda *args: [function(*args)], *args)
    items: dict[Node, Any] = {item: item.args[1] for item in old.users}

    def used_results(*args: Any) -> list[Tensor]:
        results = function(*args)
        return [results[index] for index in items.values()]

    return replace_all(list(items), old, used_results, *args)


def replace_all(olds: Sequence[Node], before: Node, function: Callable[..., Any], *args: Any) -> list[Node]:
    """Like `replace`, for a function with one result for each of `olds`. Returns the new nodes."""

    def conforming(*args: Any) -> list[Tensor]:
        return [_conform(new, value(old)) for new, old in zip(function(*args), olds, strict=True)]

    results, added = emit(before, conforming, *args)
    inputs = {arg for old in olds for arg in old.all_input_nodes} - set(olds)
    for old, new in zip(olds, results, strict=True):
        old.replace_all_uses_with(new)
        _follow_aliases(new, storages(old))
        if new in added and ORIGIN in old.meta:
            new.meta[ORIGIN] = old.meta[ORIGIN]
    for old in sorted(olds, reverse=True):
        old.graph.erase_node(old)
    erase_unused(inputs)
    return added


def _follow_aliases(new: Node, stale: set[int]) -> None:
    """Views of a replaced value, and writes to it, still have fakes in its old memory, which would hide the writes."""
    aliases, pending = set(), list(new.users)
    while pending:
        if (node := pending.pop()) not in aliases and node.op == "call_function" and storages(node) & stale:
            aliases.add(node)
            pending += node.users
    for node in sorted(aliases):
        with symbolically(value(new)):
            args, kwargs = pytree.tree_map_only(Tensor, Tensor.detach, value((node.args, node.kwargs)))
            node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]


def infer(node: Node) -> None:
    """Gives it the fake value for its operands. If those have other strides now, a `view` may have to copy."""
    assert callable(node.target)
    args, kwargs = value((node.args, node.kwargs))
    with symbolically(*pytree.tree_leaves((args, kwargs))):
        try:
            node.meta["val"] = node.target(*args, **kwargs)
        except (RuntimeError, ValueError):
            if node.target != aten.view.default:
                raise
            node.target = aten.reshape.default
            node.meta["val"] = aten.reshape.default(*args, **kwargs)


@contextmanager
def marking(node: Node, marks: Mapping[str, Any]) -> Iterator[None]:
    """What takes the place of `node` in here has these in its `meta`."""
    before = {key: node.meta.get(key) for key in marks}
    node.meta.update(marks)
    try:
        yield
    finally:
        node.meta.update(before)


def origins(nodes: Iterable[Node]) -> list[str]:
    return [node.meta[ORIGIN] for node in sorted(nodes) if ORIGIN in node.meta]


def copy_of(module: GraphModule) -> GraphModule:
    return GraphModule(module, copy.deepcopy(module.graph))


def _conform(new: Tensor, old: Tensor) -> Tensor:
    """Later code may depend on strides too: `view` can fail, and `reshape` decides whether to alias."""
    require(same_shape(new.shape, old.shape), "the replacement has another shape")
    require(new.dtype == old.dtype, f"the replacement gives {dtype_name(new.dtype)}, not {dtype_name(old.dtype)}")
    if not same_strides(new, old):
        with disable_proxy_modes_tracing():
            order = old.dim_order()
        new = new.permute(order).contiguous().permute([order.index(axis) for axis in range(old.dim())])
        require(same_strides(new, old), "the result is a view with gaps, which a fresh tensor cannot replace")
    return new


def same_strides(a: Tensor, b: Tensor) -> bool:
    axes = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(same_size(size, 1) or same_size(x, y) for size, x, y in axes)


def erase_unused(nodes: Iterable[Node]) -> None:
    """Erases those of `nodes` that nothing uses, and whatever only they used."""
    pending, erased = sorted(set(nodes)), set()
    while pending:
        node = pending.pop()
        if node not in erased and not node.users and is_pure(node):
            pending += node.all_input_nodes
            erased.add(node)
            node.graph.erase_node(node)


def check(graph: Graph) -> None:
    """Raises unless the graph is well formed and every value that is used has its fake."""
    graph.lint()
    for node in graph.nodes:
        if node.users and isinstance(node.target, OpOverload) and "val" not in node.meta:
            raise AssertionError(f"{node.format_node()} has no fake value")
