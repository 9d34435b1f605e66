"""Makes a graph use autocast's cached copy of each weight, as eager does, instead of casting on every call."""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from rewriter._torch import OpOverload
from rewriter._torch.dispatch import has_kernel
from rewriter.ir.edit import IN_AUTOCAST, emit
from rewriter.ir.nodes import is_tensor, value


@torch.library.custom_op("rewriter::npu_autocast_weight", mutates_args=())
def _cached_cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Autocast's own copy, which lives exactly as long as it does in eager. This einsum launches nothing."""
    with torch.autocast("npu", dtype):
        return torch.einsum("...->...", weight)


@_cached_cast.register_fake
def _(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(weight, dtype=dtype)


def use_autocasts_cache(module: GraphModule) -> None:
    if not (torch.is_autocast_enabled("npu") and torch.is_autocast_cache_enabled()):
        return
    dtype = torch.get_autocast_dtype("npu")
    for weight in module.graph.find_nodes(op="placeholder"):
        if weight.meta.get("is_weight") and (value(weight).device.type, value(weight).dtype) == ("npu", torch.float32):
            for user in [user for user in weight.users if _casts_down(user, dtype)]:
                user.replace_input_with(weight, emit(user, _cached_cast, weight, dtype)[0])
    module.recompile()


def _casts_down(node: Node, dtype: torch.dtype) -> bool:
    is_autocast = isinstance(node.target, OpOverload) and has_kernel(node.target, "AutocastPrivateUse1")
    return is_autocast and is_tensor(node) and value(node).dtype == dtype and not node.meta.get(IN_AUTOCAST)
