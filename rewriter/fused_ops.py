"""Groups of ops that a kernel can run as one. They are no public API, and a model's report counts their members.

A modulation operand is a list: one tensor, or the two that `choice` picks between for each token.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rewriter import ops
from rewriter.engine.op import Op


@Op
def norm_rope(
    streams: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    cosines: Sequence[Tensor | None],
    sines: Sequence[Tensor | None],
    eps: float,
    norm_axes: int,
    interleaved: bool,
    axis: int,
) -> Tensor:
    """Each stream after RMSNorm over its last one or two axes and RoPE, if it has tables, joined along `axis`."""
    parts = []
    for x, weight, cos, sin in zip(streams, weights, cosines, sines, strict=True):
        normed = ops.rms_norm(x.flatten(-norm_axes), weight, eps).reshape(x.shape)
        parts.append(normed if cos is None else ops.rope(normed, cos, sin, interleaved))
    return torch.cat(parts, axis)


@Op
def norm_rope_qkv(
    queries: Sequence[Tensor],
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    query_weights: Sequence[Tensor | None],
    key_weights: Sequence[Tensor | None],
    cosines: Sequence[Tensor | None],
    sines: Sequence[Tensor | None],
    eps: float,
    interleaved: bool,
    axis: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """An attention's operands: `norm_rope` by head of the queries and of the keys, and the values joined likewise."""
    rest = cosines, sines, eps, 1, interleaved, axis
    return norm_rope(queries, query_weights, *rest), norm_rope(keys, key_weights, *rest), torch.cat(list(values), axis)


@Op
def joint_rope(
    streams: Sequence[Tensor], cosines: Sequence[Tensor], sines: Sequence[Tensor], interleaved: bool, axis: int
) -> Tensor:
    """Each stream after RoPE, joined along `axis`."""
    return torch.cat([ops.rope(*operands, interleaved) for operands in zip(streams, cosines, sines, strict=True)], axis)


def _chosen(choice: Tensor | None, rows: Sequence[Tensor]) -> Tensor:
    return rows[0] if choice is None or len(rows) == 1 else torch.where(choice, rows[0], rows[1])


@Op
def chosen_residual(x: Tensor, choice: Tensor | None, gate: Sequence[Tensor], y: Tensor) -> Tensor:
    """`gated_residual`, rounded to x's dtype."""
    return ops.gated_residual(x, _chosen(choice, gate), y).to(x.dtype)


@Op
def chosen_norm(
    x: Tensor,
    choice: Tensor | None,
    scale: Sequence[Tensor],
    shift: Sequence[Tensor],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
) -> Tensor:
    """`modulated_norm`."""
    return ops.modulated_norm(x, _chosen(choice, scale), _chosen(choice, shift), weight, bias, eps, rms)


@Op
def residual_norm(
    x: Tensor,
    choice: Tensor | None,
    gate: Sequence[Tensor],
    y: Tensor,
    scale: Sequence[Tensor],
    shift: Sequence[Tensor],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
) -> tuple[Tensor, Tensor]:
    """The modulated norm of a gated residual, and that residual."""
    total = chosen_residual(x, choice, gate, y)
    return chosen_norm(total, choice, scale, shift, weight, bias, eps, rms), total
