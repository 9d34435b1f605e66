"""A linear in int8 or fp8, as two ops, and attention in int8. Their names are public, but their arguments may change.

A linear's operands are rotated by one block-diagonal Hadamard matrix, which spreads outliers and cancels in the
product. Then each token and each output channel gets a symmetric scale, or in MXFP8 each block of 32 numbers gets a
power of two. No data set is needed.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rewriter import ops
from rewriter._torch.tensors import is_fake
from rewriter.ops.op import Op
from rewriter.ops.samples import Draw, Sample

MXFP8 = torch.float8_e8m0fnu  # as a `dtype`, the format goes by that of its scales; its values are in e4m3
DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "mxfp8": MXFP8}
FORMATS = {"int8": ["int8"], "fp8": ["fp8", "mxfp8"]}  # of each precision; a linear gets the first that has kernels
MX_BLOCK = 32
_GROUPS = (256, 128, 64, 32)  # the sizes of the rotation's blocks
_LEAST_SIZE = 1e-30  # for a row of zeros
_MOST_AT_ONCE = 1 << 26  # numbers in 32 bits; at 75,600 tokens, each step of an MLP's would take 4 GB


@Op
def quantize(
    x: Tensor, norm: Sequence[Tensor | None], eps: float, rms: bool, group: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The rows of `normed(x, ...)`, padded, rotated in blocks of `group` and in `dtype`, and their scales."""
    rows, scale = (
        normed(x, norm, eps, rms).flatten(0, -2),
        _scaled_by_block if dtype == MXFP8 else partial(scaled, dtype=dtype),
    )
    return by_rows(lambda rows: scale(rotated(padded(rows).float(), group)), rows.size(1), rows)


@Op
def quantized_linear(
    values: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor | None,
    bias: Tensor | None,
    gelu: bool,
    group: int,
    dtype: torch.dtype,
) -> Tensor:
    """A linear of the results of `quantize`, in `dtype`. A weight with no scales is quantized as it is read."""
    weight, columns = quantized_weight(weight, weight_scales, group, own := format_of(values, scales))
    wide = (_from_blocks(weight, columns) if own == MXFP8 else weight.float()).T

    def multiplied(values: Tensor, scales: Tensor) -> Tensor:
        if own == MXFP8:
            return _finished(_from_blocks(values, scales) @ wide, bias, gelu, dtype)
        return rescaled(values.float() @ wide, scales, columns, bias, gelu, dtype)

    return by_rows(multiplied, max(weight.shape), values, scales)


@Op
def quantized_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, causal: bool, heads_first: bool
) -> Tensor:
    """`attention` with its scores in int8, and a scale for each query and key. The mask is one of padding.

    Keys share a large mean, which would use up their range. Taking it away changes no softmax. In causal attention
    it stays, since a later key must not reach an earlier query.
    """

    def rounded(x: Tensor) -> Tensor:
        values, scales = scaled(x.flatten(0, -2), torch.int8)
        return (values * scales.unsqueeze(1)).view(x.shape)

    wide, tokens = key.float(), -2 if heads_first else -3
    kept = torch.ones_like(wide[..., :1], dtype=torch.bool)
    if mask is not None:
        kept = kept & (mask.reshape(-1, 1, mask.size(-1), 1) if heads_first else mask.reshape(-1, mask.size(-1), 1, 1))
    mean = wide.where(kept, 0).sum(tokens, keepdim=True) / kept.sum(tokens, keepdim=True).clamp(min=1)
    operands = rounded(query), rounded((wide if causal else wide - mean).where(kept, 0)), value.float()
    return ops.attention.plain(*operands, mask, scale, causal, heads_first).to(query.dtype)


OPS = (quantize, quantized_linear)  # of a linear
ALL_OPS = (*OPS, quantized_attention)


def normed(x: Tensor, norm: Sequence[Any], eps: float, rms: bool) -> Tensor:
    """`norm` is empty, or the scale, shift, weight and bias of `modulated_norm`. With no scale it is `rms_norm`."""
    if not norm:
        return x
    return ops.rms_norm(x, norm[2], eps) if norm[0] is None else ops.modulated_norm(x, *norm, eps, rms)


def quantized_weight(weight: Tensor, scales: Tensor | None, group: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Its values and scales, unless it has them already."""
    if scales is not None:
        return weight, scales
    values, scales = quantize.plain(weight, [], 0.0, False, group, dtype)
    return values, scales + (group.bit_length() - 1) if dtype == MXFP8 else scales * group


def format_of(values: Tensor, scales: Tensor | None) -> torch.dtype:
    """The `dtype` that `quantize` was given."""
    return MXFP8 if scales is not None and scales.dtype == torch.uint8 else values.dtype


def by_rows(function: Callable[..., Any], width: int, *tensors: Tensor) -> Any:
    """`function(*tensors)`, a slice of the rows at a time if they are many. `width` is that of its widest step."""
    numbers = tensors[0].size(0) * width
    if not isinstance(numbers, int) or numbers <= _MOST_AT_ONCE:  # slices would fix a symbolic size
        return function(*tensors)
    results = list(map(function, *(x.tensor_split(-(-numbers // _MOST_AT_ONCE)) for x in tensors)))
    return torch.cat(results) if isinstance(results[0], Tensor) else tuple(map(torch.cat, zip(*results, strict=True)))


def padded_width(width: int) -> int:
    return width + -width % _GROUPS[-1]


def group_for(width: int, is_rotated: bool = True) -> int:
    return next(group for group in _GROUPS if padded_width(width) % group == 0) if is_rotated else 1


def padded(rows: Tensor) -> Tensor:
    missing = padded_width(int(rows.size(1))) - int(rows.size(1))
    return F.pad(rows, (0, missing)) if missing else rows


def rotated(rows: Tensor, group: int) -> Tensor:
    return rows if group == 1 else (rows.reshape(-1, group) @ rotation(group, rows)).view(rows.shape)


def rotation(group: int, like: Tensor) -> Tensor:
    """Its entries are ±1/group, so nothing overflows. The product of two rotated rows is `group` times too small."""
    return (_hadamard if is_fake(like) else _kept_hadamard)(group, like.dtype, like.device)


def _hadamard(group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The signs of its rows spread a constant too, such as the mean of a GELU's results."""
    columns = torch.arange(group, device="cpu")
    rows = columns[:, None]
    bits = (rows & columns) ^ (rows & rows >> 1 & 0x55)
    for shift in (4, 2, 1):  # their parity ends in the lowest
        bits = bits ^ bits >> shift
    return ((1 - 2 * (bits & 1)).float() / group).to(device, dtype)


_kept_hadamard = cache(torch.inference_mode(False)(_hadamard))


def scaled(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each row in an 8-bit dtype, and the scales."""
    largest = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    scales = rows.abs().amax(1).float().clamp(min=_LEAST_SIZE) / largest
    values = rows.float() / scales.unsqueeze(1)
    return (values.round() if dtype == torch.int8 else values).to(dtype).contiguous(), scales


def _scaled_by_block(rows: Tensor) -> tuple[Tensor, Tensor]:
    """A scale is the exponent byte of an fp32 number, rounded up so that no value is cut off. They come in pairs."""
    blocks = rows.unflatten(1, (-1, MX_BLOCK))
    least = blocks.abs().amax(2).clamp(min=_LEAST_SIZE) / torch.finfo(torch.float8_e4m3fn).max
    exponents = (least.log2().ceil() + 127).nan_to_num(255, 255)  # 255 is NaN
    values = (blocks / torch.exp2(exponents - 127).unsqueeze(2)).flatten(1).to(torch.float8_e4m3fn)
    return values, F.pad(exponents, (0, exponents.size(1) % 2)).to(torch.uint8).unflatten(1, (-1, 2))


def _from_blocks(values: Tensor, scales: Tensor) -> Tensor:
    blocks = values.float().unflatten(1, (-1, MX_BLOCK))
    return (blocks * torch.exp2(scales.flatten(1).float() - 127)[:, : blocks.size(1), None]).flatten(1)


def rescaled(
    sums: Tensor, rows: Tensor, columns: Tensor, bias: Tensor | None, gelu: bool, dtype: torch.dtype
) -> Tensor:
    """From the products' sums and both operands' scales."""
    return _finished(sums.float() * columns * rows.unsqueeze(1), bias, gelu, dtype)


def _finished(y: Tensor, bias: Tensor | None, gelu: bool, dtype: torch.dtype) -> Tensor:
    """Near fp16's limit, the error must not make an infinity."""
    y = y if bias is None else y + bias
    y = F.gelu(y, approximate="tanh") if gelu else y
    return (y.clamp(-65504, 65504) if dtype == torch.float16 else y).to(dtype)


def _samples(draw: Draw) -> Iterator[Sample]:
    """One op means nothing without the other. Together they approximate a linear."""

    def both(dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        group = group_for(draw.width)
        return quantized_linear(*quantize(x, [], 0.0, False, group, dtype), weight, None, bias, True, group, x.dtype)

    def exact(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ops.gelu_mlp.plain(x.flatten(0, -2), weight, bias, None, None)

    (linear,) = ops.linear.samples(draw)
    for name, dtype in DTYPES.items():
        yield Sample(linear.arguments, name, partial(both, dtype), exact)


quantize.register_samples(_samples)
quantized_linear.register_samples(_samples)


@quantized_attention.register_samples
def _(draw: Draw) -> Iterator[Sample]:
    samples = ops.attention.samples(draw)
    return (x._replace(exact=ops.attention.plain) for x in samples if x.note != "empty rows")


quantized_attention.register_flops(ops.attention.flops)


@quantize.register_flops
def _(x: Tensor, **_: Any) -> int:
    return 10 * x.numel()


@quantized_linear.register_flops
def _(values: Tensor, weight: Tensor, **_: Any) -> int:
    return 2 * values.size(0) * weight.numel()
