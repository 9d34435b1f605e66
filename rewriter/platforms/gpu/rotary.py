"""RoPE in a form that Inductor fuses with the norm before it and the join after it.

The plain form joins two halves, and needs the norm's result twice. Here a channel's partner is only another index
into the input, the sign is in the table, and the norm's factor comes last.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rewriter import fused_ops, ops
from rewriter.engine.kernel import Kernel
from rewriter.engine.nodes import same_shape, same_size
from rewriter.engine.prologue import once_per_step
from rewriter.engine.refusal import require

NAME = "indexed_rope"


def _in_pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, int]:
    return (x.unflatten(-1, (-1, 2)), -1) if interleaved else (x.unflatten(-1, (2, -1)), -2)


def _turn(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    def partners(y: Tensor) -> Tensor:
        pairs, axis = _in_pairs(y, interleaved)
        return pairs.flip(axis).flatten(-2)

    pairs, axis = _in_pairs(sin, interleaved)
    first, second = pairs.unbind(axis)
    cos, signed = once_per_step(cos), once_per_step(torch.stack([-first, second], axis).flatten(-2))
    straight, turned = x.float(), partners(x).float()
    if weight is not None:
        straight, turned = straight * weight, turned * partners(weight)
    return straight * cos + turned * signed


def _check(x: Tensor, cos: Tensor | None, sin: Tensor | None, *args: Any) -> None:
    require(x.dtype in (torch.float16, torch.bfloat16, torch.float32), "it computes in float32")
    for table in filter(torch.is_tensor, (cos, sin)):
        require(table.dim() > 0 and same_size(table.size(-1), x.size(-1)), "a table has another width than the input")


def _check_streams(streams: Sequence[Tensor], weights: Any, cosines: Any, sines: Any, *args: Any) -> None:
    for x, weight, cos, sin in zip(streams, weights, cosines, sines, strict=True):
        _check(x, cos, sin)
        require(
            weight is None or same_shape(weight.shape, [math.prod(x.shape[-args[1] :])]), "the weight is not one row"
        )


def _rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return _turn(x, None, cos, sin, interleaved).to(x.dtype)


def _norm_rope(streams: Sequence[Tensor], weights: Any, cosines: Any, sines: Any, *args: Any) -> Tensor:
    eps, norm_axes, interleaved, axis = args
    parts = []
    for x, weight, cos, sin in zip(streams, weights, cosines, sines, strict=True):
        factor = torch.rsqrt(x.float().square().mean(list(range(-norm_axes, 0)), keepdim=True) + eps)
        weight = None if weight is None else weight.reshape(x.shape[-norm_axes:])
        if cos is None:
            turned = x.float() if weight is None else x.float() * weight
        else:
            turned = _turn(x, weight, cos, sin, interleaved)
        parts.append((turned * factor).to(x.dtype))
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]


KERNELS = [Kernel(NAME, fused_ops.norm_rope, _norm_rope, _check_streams), Kernel(NAME, ops.rope, _rope, _check)]
