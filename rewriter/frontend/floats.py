"""A float that is left open comes into a graph as a tensor, and stays one through any arithmetic."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from rewriter._torch import pytree
from rewriter._torch.dispatch import on_fakes_alone
from rewriter._torch.tensors import as_full_precision, size_hint

_SUMS = ("add", "sub", "mul", "truediv", "div", "true_divide", "neg", "pos", "abs")
_TAKE_TENSORS = (*_SUMS, "pow", "lerp", "clamp", "clamp_min", "clamp_max")


@dataclass
class OpenFloat:
    tensor: Tensor  # float64, of rank 0
    symbol: Any  # the SymFloat that Dynamo had for it


def open_floats(captured: GraphModule) -> list[Node]:
    """The nodes that read them from their tensors."""
    reads = captured.graph.find_nodes(op="call_method", target="item")
    return [x for x in reads if x.all_input_nodes[0].op == "placeholder" and _is_known_float(x)]


def _is_known_float(node: Node) -> bool:
    number = node.meta.get("example_value")
    return isinstance(number, torch.SymFloat) and size_hint(number) is not None


def fix(reads: Collection[Node]) -> None:
    """From now on the trace holds only for the values that these have."""
    for node in reads:
        float(node.meta["example_value"])


def call_with_floats(node: Node, call: Callable[..., Any], args: Any, kwargs: Any, is_for_good: bool) -> Any:
    """A call that needs a float's value gets it. Unless this is only a trial, that costs a guard."""
    name, expected = getattr(node.target, "__name__", str(node.target)), node.meta.get("example_value")
    own = getattr(node.target, "__module__", None) in (None, "torch", "_operator")
    plain = name.removeprefix("i") if getattr(node.target, "__module__", "") == "_operator" else name.removesuffix("_")
    name, is_in_place = plain, plain != name
    if isinstance(expected, torch.SymFloat) and own and (name in _SUMS or (name == "pow" and args[1] in (2, 3))):
        if name == "truediv" and isinstance(args[1], OpenFloat) and is_for_good:
            with on_fakes_alone():
                bool(args[1].symbol != 0)  # a guard, since Python raises where a tensor would give infinity
        return OpenFloat(call(*_as_tensors(args, torch.float64), **kwargs), expected)
    if isinstance(expected, torch.SymBool) and not node.users:  # Dynamo has a guard for the branch
        return None
    if node.target is as_full_precision:  # it is returned or stored
        return args[0].tensor.clone()
    if (
        isinstance(expected, Tensor)
        and expected.is_floating_point()
        and own
        and name in _TAKE_TENSORS
        and "out" not in kwargs
    ):
        wide = torch.promote_types(expected.dtype, torch.float32)  # as a kernel takes a Python float
        if isinstance(kwargs.get("alpha"), OpenFloat) and len(args) == 2 and isinstance(args[1], Tensor):
            args, kwargs = (args[0], args[1].to(wide) * kwargs["alpha"].tensor.to(wide)), {}
        is_there = all(x.device == expected.device or name in _SUMS for x in _tensors(args, kwargs))
        # Only as the second operand of arithmetic is a tensor of rank 0 not rounded to the other's dtype.
        is_rounded = wide != expected.dtype and not (name in _SUMS and args and isinstance(args[0], Tensor))
        if "alpha" not in kwargs and is_there and not (is_rounded and is_in_place):
            if is_rounded:
                args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.to(wide), (args, kwargs))
            args, kwargs = _as_tensors((args, kwargs), wide)
            result = call(*args, **kwargs)
            return result if result.dtype == expected.dtype else result.to(expected.dtype)
    number = float if is_for_good else size_hint
    args, kwargs = pytree.tree_map_only(OpenFloat, lambda x: number(x.symbol), (args, kwargs))
    return call(*args, **kwargs)


def _as_tensors(values: Any, dtype: torch.dtype) -> Any:
    return pytree.tree_map_only(OpenFloat, lambda x: x.tensor if dtype == torch.float64 else x.tensor.to(dtype), values)


def _tensors(*values: Any) -> list[Tensor]:
    return [x.tensor for x in pytree.tree_leaves(values) if isinstance(x, OpenFloat)]
