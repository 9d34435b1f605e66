"""What running a graph does besides giving its results, which decides whether it may be run twice."""

from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from rewriter._torch import OpOverload, pytree
from rewriter._torch.operators import schema
from rewriter.ir.aliasing import Memory, is_pure, storages, written_inputs
from rewriter.ir.nodes import aten, operator_name, value
from rewriter.ops.op import Effect, Op

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd", "_dtensor", "symm_mem")
_SELF_CONTAINED = ("aten", "prims", "rewriter", "npu", "mindiesd")
_STEPS = (aten.round.default, aten.floor.default, aten.ceil.default, aten.sign.default)


class Effects(NamedTuple):
    written: list[int]  # positions of inputs
    may_draw: bool  # random numbers
    decides: bool  # it turns real numbers into indices or masks, so one rounding can change a whole row
    unrepeatable: str  # why it must run exactly once, if it must
    may_hide_state: bool  # it calls a custom operator

    def including(self, rewritten: "Effects") -> "Effects":
        """Rules and passes may bring in ops with effects of their own."""
        unrepeatable = self.unrepeatable or rewritten.unrepeatable
        return self._replace(may_draw=self.may_draw or rewritten.may_draw, unrepeatable=unrepeatable)


def effects_of(module: GraphModule) -> Effects:
    calls = calls_in(module)
    reason = next(filter(None, map(why_only_once, calls)), "")
    may_draw, decides, is_open = (any(map(question, calls)) for question in (_may_draw, _decides, is_foreign))
    return Effects(written_inputs(module.graph), may_draw, decides, reason, is_open)


def calls_in(module: GraphModule) -> list[Node]:
    """With those in the branches of control flow."""
    graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
    return [node for graph in graphs for node in graph.nodes if isinstance(node.target, OpOverload)]


def is_foreign(node: Node) -> bool:
    return getattr(node.target, "namespace", "") not in _SELF_CONTAINED


def _decides(node: Node) -> bool:
    given, made = (
        [x for x in pytree.tree_leaves(value(nodes)) if isinstance(x, torch.Tensor)]
        for nodes in (node.all_input_nodes, node)
    )
    is_discrete = any(not (x.is_floating_point() or x.is_complex()) for x in made) or node.target in _STEPS
    return is_discrete and any(x.is_floating_point() for x in given)


def _declares(node: Node, effect: Effect) -> bool:
    return (op := Op.of(node)) is not None and effect in op.effects


def _may_draw(node: Node) -> bool:
    if _declares(node, Effect.RANDOM) or is_foreign(node):  # custom operators seldom say so
        return True
    if node.target in (aten.dropout.default, aten.dropout_.default):
        return bool(node.args[1] and node.args[2])
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and not is_pure(node)


def why_only_once(node: Node) -> str:
    assert isinstance(node.target, OpOverload)
    operator = node.target
    if _declares(node, Effect.ONCE):
        return f"the op {operator_name(node)} declares that it must run only once"
    # One rank may compile where another does not, so a second run would leave it waiting.
    if operator.namespace in _COLLECTIVES:
        return f"it holds the collective {operator}, which every rank must call equally often"
    if is_foreign(node) and torch.distributed.is_available() and torch.distributed.is_initialized():
        return f"{operator} may be a collective, which every rank must call equally often"
    if is_foreign(node) and not schema(operator).returns and not schema(operator).is_mutable:
        return f"{operator} is called for an effect that cannot be undone"
    is_reshaping = torch.Tag.inplace_view in operator.tags and operator is not aten.detach_.default
    if is_reshaping and storages(node) and Memory.INPUTS in Memory(node.graph).of([node]):
        return f"{operator} changes the shape or the memory of an input"
    return ""
