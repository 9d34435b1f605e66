"""Describes a graph's nodes as plain data, for the Plan."""

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from rewriter._torch import OpOverload, pytree
from rewriter._torch.tensors import size_hint
from rewriter.ir.edit import ORIGIN, SITES
from rewriter.ir.nodes import arguments, dtype_name, operator_name, value
from rewriter.ops.op import Op
from rewriter.plan.graph import Line, Place, Plan


def describe(plan: Plan, node: Node, place: Place) -> Line:
    return Line(
        name=node.name,
        op=node.op,
        kind=_kind(node),
        label=node.meta.get("label") or _label(node),
        inputs=[arg.name for arg in node.all_input_nodes],
        constants=[repr(arg) for arg in node.args if isinstance(arg, int | float | str | torch.dtype)],
        type=_type_text(value(node)),
        place=place,
        code=_call(node) if node.op == "call_function" else _expression(node.args[0]) if node.op == "output" else "",
        origin=node.meta.get(ORIGIN),
        sites=[plan.matches.index(site) for site in node.meta.get(SITES, ()) if site in plan.matches],
        operands=_operands(node) if Op.of(node) else [],
    )


def _operands(node: Node) -> list[tuple[str, str]]:
    given = arguments(node).items()
    return [(name, x.name) for name, arg in given for x in pytree.tree_leaves(arg) if isinstance(x, Node)]


def _kind(node: Node) -> str:
    if isinstance(value(node), torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
        return "size"
    if node.op in ("placeholder", "get_attr"):
        return "weight" if node.meta.get("is_weight") else "input"
    if node.op == "output":
        return "output"
    is_view = node.target is operator.getitem or (isinstance(node.target, OpOverload) and node.target.is_view)
    return "op" if Op.of(node) else "view" if is_view and _label(node) != "to" else "call"


def _label(node: Node) -> str:
    return op.name if (op := Op.of(node)) else operator_name(node)


def _type_text(fake: Any) -> str:
    """As in `bfloat16[1, 4096, 3072]`, with the sizes of the traced call."""
    if isinstance(fake, torch.Tensor):
        return f"{dtype_name(fake.dtype)}{[size_hint(size) for size in fake.shape]}"
    if isinstance(fake, tuple | list):
        return f"({', '.join(map(_type_text, fake))})"
    return "" if fake is None else str(size_hint(fake))


def _call(node: Node) -> str:
    if node.target is operator.getitem:
        return f"{_expression(node.args[0])}[{_expression(node.args[1])}]"
    if (op := Op.of(node)) and op.__module__ == "rewriter.ops":
        function = f"ops.{op.name}"
    elif isinstance(node.target, OpOverload):
        function = str(node.target) if node.target.namespace == "aten" else f"torch.ops.{node.target}"
    else:
        function = f"{str(node.target.__module__).removeprefix('_')}.{_label(node)}"
    keywords = (f"{key}={_expression(arg)}" for key, arg in node.kwargs.items())
    return f"{function.removesuffix('.default')}({', '.join([*map(_expression, node.args), *keywords])})"


def _expression(arg: Any) -> str:
    if isinstance(arg, Node):
        return f"${{{arg.name}}}"
    if isinstance(arg, tuple | list):
        return f"[{', '.join(map(_expression, arg))}]"
    if isinstance(arg, float) and not math.isfinite(arg):
        return f"float('{arg}')"
    return repr(str(arg) if isinstance(arg, torch.device) else arg).replace("$", "$$")
