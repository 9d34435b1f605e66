"""A private copy of a graph at the sizes of one real call, which can be lowered and run any number of times."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from rewriter._torch import pytree
from rewriter._torch.tensors import adjust_fake_results, new_fake_mode
from rewriter.errors import RewriteError
from rewriter.ir.effects import calls_in, why_only_once
from rewriter.ir.nodes import value
from rewriter.ir.unit import Unit
from rewriter.timing.stepping import Watched


def at_real_sizes(
    unit: Unit, inputs: Sequence[Any], fake_result: Callable[..., Any], skipped: Collection[Any] = ()
) -> Unit:
    """Its fakes have fixed sizes, so lowering it is quick and adds no guard.

    The `skipped` operators, and those that must run only once, are not called and give made-up results.
    """

    def noted(node: Node, call: Callable[[], Any]) -> Any:
        node.meta["val"] = pytree.tree_map_only(Tensor, Tensor.detach, result := call())
        return result

    copy = unit.copy()
    with new_fake_mode() as mode:
        adjust_fake_results(mode, fake_result)
        fakes = [mode.from_tensor(x, static_shapes=True) if isinstance(x, Tensor) else x for x in inputs]
        Watched(copy.module, noted).run(*fakes)
    for node, fake in zip(copy.graph.find_nodes(op="placeholder"), fakes, strict=True):
        node.meta["val"] = fake
    for node in [node for node in calls_in(copy.module) if node.target in skipped or why_only_once(node)]:
        if node.graph is not copy.graph:  # the copy shares its branches with the real graph
            raise RewriteError(f"a branch calls {node.target}, which may not be safe to call again")
        node.target, node.kwargs = _standing_in_for(value(node)), {}
    copy.module.recompile()
    return copy


def _standing_in_for(fakes: Any) -> Callable[..., Any]:
    def stand_in(*args: Any) -> Any:
        return made_up(fakes)

    return stand_in


def made_up(fakes: Any) -> Any:
    """Real tensors like these, with the same values each time."""

    def real(fake: Tensor) -> Tensor:
        span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(fake.shape, fake.stride(), strict=True))
        values = torch.rand(span, generator=torch.Generator(), device="cpu")  # as indices, these are all zero
        return values.to(fake.device, fake.dtype).as_strided(fake.shape, fake.stride())

    return pytree.tree_map_only(Tensor, real, fakes)


def alone(nodes: Collection[Node]) -> tuple[GraphModule, list[Any]]:
    """Some nodes as a graph of their own, with made-up inputs."""
    graph, operands = Graph(), dict.fromkeys(arg for node in sorted(nodes) for arg in node.all_input_nodes)
    inputs = [arg for arg in operands if arg not in nodes and isinstance(value(arg), Tensor)]
    copies: dict[Node, Any] = {arg: graph.placeholder(arg.name) for arg in inputs}
    for arg in inputs:
        copies[arg].meta["val"] = value(arg)
    for node in sorted(nodes):
        copies[node] = graph.node_copy(node, lambda arg: copies.get(arg, value(arg)))
    results = (node for node in sorted(nodes) if isinstance(value(node), Tensor) and not set(node.users) <= set(nodes))
    graph.output([copies[node] for node in results])
    return GraphModule(torch.nn.Module(), graph), list(made_up(value(inputs)))
