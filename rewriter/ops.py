"""The built-in ops. Each function is the op's definition, its fallback and its kernels' oracle."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rewriter.chunked_scan import chunked_scan
from rewriter.engine.nodes import autocast_dtype
from rewriter.engine.op import Op

__all__ = [
    "attention",
    "gated_linear_attention",
    "gated_residual",
    "gelu_mlp",
    "modulated_norm",
    "rms_norm",
    "rope",
    "swiglu",
]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def _precise(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _unit_rms(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


@Op
def gelu_mlp(
    x: Tensor, up: Tensor | None, up_bias: Tensor | None, down: Tensor | None, down_bias: Tensor | None
) -> Tensor:
    """Linear, tanh GELU, linear. Weights are `[out, in]`. A linear without one is left out, as under LoRA."""
    return between_linears(ACTIVATIONS["gelu_tanh"], x, up, up_bias, down, down_bias)


def between_linears(activation: Callable[[Tensor], Tensor], x: Tensor, *layers: Any) -> Tensor:
    up, up_bias, down, down_bias = layers
    hidden = activation(x if up is None else F.linear(x, up, up_bias))
    return hidden if down is None else F.linear(hidden, down, down_bias)


@Op
def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * weight` over the last axis, in at least fp32, rounded to x's dtype."""
    normed = _unit_rms(_precise(x), eps)
    return (normed if weight is None else normed * weight).to(x.dtype)


@Op
def modulated_norm(
    x: Tensor, scale: Tensor, shift: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> Tensor:
    """`norm(x) * (1 + scale) + shift`, with LayerNorm or RMSNorm. Scale and shift broadcast to x."""
    normed = _unit_rms(_precise(x), eps) if rms else F.layer_norm(_precise(x), x.shape[-1:], eps=eps)
    if weight is not None:
        normed = normed * weight
    if bias is not None:
        normed = normed + bias
    return (normed * (1 + _precise(scale)) + shift).to(x.dtype)


def quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    """Maps each pair of channels `(a, b)` to `(-b, a)`. Pairs are neighbours, or half a head apart."""
    axis = -1 if interleaved else -2
    pairs = x.unflatten(-1, (-1, 2) if interleaved else (2, -1))
    return torch.cat([-pairs.narrow(axis, 1, 1), pairs.narrow(axis, 0, 1)], axis).flatten(-2)


@Op
def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`x * cos + quarter_turn(x) * sin`. The tables have x's width and broadcast to it."""
    return (_precise(x) * cos + _precise(quarter_turn(x, interleaved)) * sin).to(x.dtype)


@Op
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    heads_first: bool,
) -> Tensor:
    """SDPA on `[batch, heads, tokens, size]`, or on `[batch, tokens, heads, size]` unless `heads_first`.

    Keys and values may have fewer heads. The mask is SDPA's in both layouts: true keeps, floats are added.
    """
    if not heads_first:
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    grouped = all(x.dim() > 2 for x in (query, key, value)) and any(x.size(-3) < query.size(-3) for x in (key, value))
    out = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=grouped)
    return out if heads_first else out.transpose(1, 2)


@Op
def gated_residual(x: Tensor, gate: Tensor, y: Tensor) -> Tensor:
    """`x + gate * y`. The gate broadcasts to x and y, which have one shape."""
    return torch.addcmul(x, gate, y)


@Op
def swiglu(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`activation(gate) * up`, with "silu", "gelu" or "gelu_tanh"."""
    return ACTIVATIONS[activation](gate) * up


@Op
def gated_linear_attention(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, state: Tensor | None = None, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """For each token t: `S = decay[t][:, None] * S + outer(key[t], value[t])` and `out[t] = scale * query[t] @ S`.

    Query, key and decay are `[..., tokens, K]`, value is `[..., tokens, V]`, and the state S is `[..., K, V]`,
    zero unless given. `decay` is the factor itself, not its logarithm. Returns the outputs and the final state.
    """
    if not (query.dim() > 1 and query.shape == key.shape == decay.shape and query.shape[:-1] == value.shape[:-1]):
        raise ValueError("query, key and decay must have one shape, and value may differ in the last axis only")
    # Autocast would round the state in the scan's matmuls.
    with torch.autocast(query.device.type, enabled=False) if autocast_dtype(query.device) else nullcontext():
        out, final = chunked_scan(_precise(query), _precise(key), _precise(value), _precise(decay), state)
    return (out * scale).to(value.dtype), final.to(value.dtype if state is None else state.dtype)
