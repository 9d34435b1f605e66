"""The conditions under which a matched subgraph may be replaced, whatever its rule."""

import operator
from collections.abc import Collection

import torch
from torch.fx import Node

from rewriter._torch.operators import ENTER_AUTOCAST, EXIT_AUTOCAST
from rewriter.ir.aliasing import Memory, between, is_opaque, is_view, storages
from rewriter.ir.nodes import (
    aten,
    dtype_name,
    holds,
    is_cast,
    is_reshape,
    is_tensor,
    is_widening,
    operator_name,
    tests_values,
    value,
)
from rewriter.ir.refusal import Refusal, require

_MAY_OVERFLOW = ("add", "addcmul", "mul", "pow", "square", "sub")


def require_legal(root: Node, covered: Collection[Node], also_replaced: Collection[Node] = ()) -> None:
    """Refuses unless the `covered` nodes can give way to one replacement at `root`."""
    for node in also_replaced:
        is_late = all(user in covered or user > root for user in node.users)
        require(is_late, f"the result of `{operator_name(node)}` is needed before the rest is complete", node)
    _no_other_users([root, *also_replaced], covered)
    _no_write_in_between(root, covered)
    _no_rounding_lost(root, covered)


def _no_other_users(results: Collection[Node], covered: Collection[Node]) -> None:
    kept: set[Node] = set()
    for node in sorted(covered):
        if _is_cheap(node) and all(arg in kept or arg not in covered for arg in _tensors_of(node)):
            kept.add(node)
        outsiders = [user for user in node.users if user not in covered]
        if outsiders and node not in results and node not in kept:
            where = "returned" if outsiders[0].op == "output" else "used elsewhere"
            raise Refusal(f"the intermediate `{operator_name(node)}` is also {where}", node)


def _is_cheap(node: Node) -> bool:
    """Whether it is a view, a cast or a `1 + scale`, which is cheap enough to keep for an operand's other users."""
    has_number = any(isinstance(arg, int | float) for arg in node.args) and operator_name(node) in ("add", "mul")
    holds_no_memory = node.target is operator.getitem or storages(node) <= storages(_tensors_of(node))
    return is_cast(node) or has_number or holds_no_memory


def _tensors_of(node: Node) -> list[Node]:
    return [arg for arg in node.all_input_nodes if storages(arg)]


def _no_write_in_between(root: Node, covered: Collection[Node]) -> None:
    """The replacement reads all its operands at the root, which may be later than the original did."""
    first = min(covered)
    read = {*covered, *(arg for node in covered for arg in node.all_input_nodes)}
    for write in Memory(root.graph).writes_to(read):
        require(
            not first < write < root, f"`{operator_name(write)}` writes to one of its values part-way through", write
        )
    for node in between(first, root):
        if node.target in (ENTER_AUTOCAST, EXIT_AUTOCAST):
            raise Refusal("a part of it has to stay inside an autocast block that the region itself opens")
        if is_opaque(node):
            raise Refusal(f"`{operator_name(node)}` comes part-way through, and may change how the rest runs", node)


def _no_rounding_lost(root: Node, covered: Collection[Node]) -> None:
    """A rounding may move, but one that is coarser than the result's own is there on purpose."""
    result = value(root).dtype
    for node in covered:
        if is_cast(node) and not is_widening(node):
            rounded = value(node).dtype
            reason = f"a step is rounded to {dtype_name(rounded)} although the result is {dtype_name(result)}"
            require(holds(rounded, result), reason, node)


def guarded_overflow(root: Node, core: Collection[Node]) -> str:
    """Why the match keeps its own steps, if the model looks for an infinity or a NaN that the op would not give."""
    last = max(core, default=root)
    in_fp16 = (node for node in core if node is not last and is_tensor(node) and value(node).dtype == torch.float16)
    can_overflow = any(operator_name(node) in _MAY_OVERFLOW for node in in_fp16)
    if not (can_overflow or any(node.target == aten.softmax.int for node in core)):  # a softmax of nothing is NaN
        return ""
    users = list(root.users)
    for user in users:
        if tests_values(user):
            return (
                f"`{operator_name(user)}` guards the result, so each step must overflow or give NaN as it does in eager"
            )
        if is_cast(user) or is_reshape(user) or is_view(user):
            users += user.users
    return ""
