"""Calls of each op over a spread of shapes, for checking kernels on a real device."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewriter import fused_ops, ops


class Sample(NamedTuple):
    label: str
    function: Callable[..., Tensor]  # takes the tensors, and calls an op or an ATen operator
    tensors: tuple[Tensor, ...]


def _residual_norm(x: Tensor, choice: Tensor, a: Tensor, b: Tensor, y: Tensor) -> Tensor:
    return torch.cat(fused_ops.residual_norm(x, choice, [a, b], y, [b, a], [a], None, None, 1e-6, False))


def _chosen_norm(x: Tensor, choice: Tensor, a: Tensor, b: Tensor, y: Tensor) -> Tensor:
    return fused_ops.chosen_norm(x, choice, [a, b], [b, a], None, None, 1e-6, False)


def _chosen_residual(x: Tensor, choice: Tensor, a: Tensor, b: Tensor, y: Tensor) -> Tensor:
    return fused_ops.chosen_residual(x, choice, [a, b], y)


def _norm_rope(q: Tensor, short: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return fused_ops.norm_rope([short, q], [None, weight], [None, cos], [None, sin], 1e-6, 1, interleaved, -3)


def _joint_rope(q: Tensor, short: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return fused_ops.joint_rope([short, q], [cos[-9:], cos], [sin[-9:], sin], interleaved, -3)


def _norm_rope_qkv(q: Tensor, short: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    streams = [[short.roll(turns, -1), q.roll(turns, -1)] for turns in range(3)]
    weights = [[weight.roll(turns), weight.roll(turns + 1)] for turns in (0, 2)]
    tables = [[table[-9:], table] for table in (cos, sin)]
    return torch.cat(fused_ops.norm_rope_qkv(*streams, *weights, *tables, 1e-6, interleaved, -3))


def samples(dtype: torch.dtype, device: torch.device) -> Iterator[Sample]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, scale: float = 1) -> Tensor:
        return (torch.randn(shape, generator=generator) * scale).to(device, dtype)

    def sample(label: str, op: Callable[..., Tensor], tensors: tuple[Tensor, ...], *rest: Any) -> Sample:
        return Sample(label, lambda *given: op(*given, *rest), tensors)

    for batch, tokens, heads, size in [(2, 77, 3, 64), (1, 1024, 4, 128)]:
        width = heads * size
        x, shape = random(batch, tokens, width), f"{batch}x{tokens}x{width}"
        up, down = random(2 * width, width, scale=width**-0.5), random(width, 2 * width, scale=width**-0.5)
        yield sample(shape, torch.nn.functional.linear, (x, up, random(2 * width)))
        yield sample(shape, ops.gelu_mlp, (x, up, random(2 * width), down, random(width)))
        yield sample(shape, ops.rms_norm, (x, random(width)), 1e-6)
        yield sample(f"{shape}, no weight", ops.rms_norm, (x,), None, 1e-6)
        yield Sample(f"{shape}, after an add", lambda a, b, w: ops.rms_norm(a + b, w, 1e-6), (x, x.flip(1), x[0, 0]))
        for label, rows, rms in [("per sample", 1, False), ("per token", tokens, False), ("over RMSNorm", 1, True)]:
            modulation = (random(batch, rows, width), random(batch, rows, width))
            yield sample(f"{shape}, {label}", ops.modulated_norm, (x, *modulation), None, None, 1e-6, rms)

        yield sample(shape, ops.gated_residual, (x, random(batch, 1, width), x.flip(1)))
        operands = (x, x[..., :1] > 0, random(batch, 1, width), random(1, 1, width), x.flip(1))
        yield from (Sample(shape, function, operands) for function in (_residual_norm, _chosen_norm, _chosen_residual))
        yield Sample(shape, lambda both: ops.swiglu(*both.chunk(2, -1), "silu"), (x,))

        q, k, v = random(3, batch, tokens, heads, size)
        shape, angles = f"{batch}x{tokens}x{heads}x{size}", random(tokens, 1, size).float()
        for label, interleaved in [("interleaved", True), ("halves", False)]:
            yield sample(f"{shape}, {label}", ops.rope, (q, angles.cos(), angles.sin()), interleaved)
            streams = (q, k[:, :9], random(size), angles.cos(), angles.sin())
            yield sample(f"{shape}, {label}", _norm_rope, streams, interleaved)
            yield sample(f"{shape}, {label}", _joint_rope, streams, interleaved)
            yield sample(f"{shape}, {label}", _norm_rope_qkv, streams, interleaved)
        sequences = tuple(y.transpose(1, 2) for y in (q, k, v, q.sigmoid()))
        yield Sample(shape, lambda *given: ops.gated_linear_attention(*given)[0], sequences)
        padding = random(batch, 1, 1, tokens) > -0.5
        yield sample(shape, ops.attention, (q, k, v), None, None, False, False)
        yield sample(f"{shape}, padded", ops.attention, (q, k, v, padding), 0.1, False, False)
        yield sample(f"{shape}, empty rows", ops.attention, (q, k, v, padding & padding.mT), None, False, False)
        yield sample(f"{shape}, causal", ops.attention, (q, k, v), None, None, True, False)
        one_head = (k[:, :, :1].contiguous(), v[:, :, :1].contiguous())
        yield sample(f"{shape}, grouped", ops.attention, (q, *one_head), None, None, False, False)
