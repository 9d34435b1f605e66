"""What an 8-bit linear computes, in plain PyTorch. A platform's kernel runs the same steps faster.

Both operands are rotated by one block-diagonal Hadamard matrix, which spreads outliers and cancels in the product. Then
each token and each output channel gets a symmetric scale. No data set is needed.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rewriter import ops
from rewriter.plan.graph import PLAIN
from rewriter.plan.precision import INT8

_GROUPS = (256, 128, 64, 32)
_LEAST_SIZE = 1e-30  # for a row of zeros


class Norm(NamedTuple):
    """The arguments of `ops.modulated_norm` after x. Without scale and shift, it is `ops.rms_norm`."""

    scale: Tensor | None
    shift: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    rms: bool


class Quantized(NamedTuple):
    values: Tensor  # [rows, padded width]
    scales: Tensor  # [rows], in fp32
    group: int  # of the rotation; 1 if there is none


def padded_width(width: int) -> int:
    return width + -width % _GROUPS[-1]


def group_for(width: int, is_rotated: bool) -> int:
    return next(group for group in _GROUPS if padded_width(width) % group == 0) if is_rotated else 1


@cache
def rotation(group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Its entries are ±1/group, so nothing overflows, and the product of two rotated rows is `group` times too small.

    The signs of its rows spread a constant too, such as the mean of a GELU's results.
    """
    signs = [
        [(-1) ** ((i & j).bit_count() + (i & i >> 1 & 0x55).bit_count()) for j in range(group)] for i in range(group)
    ]
    with torch.inference_mode(False):
        return (torch.tensor(signs, dtype=torch.float32, device="cpu") / group).to(device, dtype)


def padded(rows: Tensor) -> Tensor:
    missing = padded_width(rows.size(1)) - rows.size(1)
    return F.pad(rows, (0, missing)) if missing else rows


def rotated(rows: Tensor, group: int) -> Tensor:
    if group == 1:
        return rows
    return (rows.reshape(-1, group) @ rotation(group, rows.dtype, rows.device)).view(rows.shape)


def scaled(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each row in an 8-bit dtype, and the scales."""
    largest = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    scales = rows.abs().amax(1).float().clamp(min=_LEAST_SIZE) / largest
    values = rows.float() / scales.unsqueeze(1)
    return (values.round() if dtype == torch.int8 else values).to(dtype).contiguous(), scales


def rescaled(
    sums: Tensor, rows: Tensor, columns: Tensor, bias: Tensor | None, gelu: bool, dtype: torch.dtype
) -> Tensor:
    """From the products' sums and both operands' scales. Near fp16's limit, the error must not make an infinity."""
    y = sums.float() * columns * rows.unsqueeze(1)
    y = y if bias is None else y + bias
    y = F.gelu(y, approximate="tanh") if gelu else y
    return (y.clamp(-65504, 65504) if dtype == torch.float16 else y).to(dtype)


class Multiplier:
    """One way to run an 8-bit linear. This one is the plain form, which any device can run."""

    name = PLAIN
    joins_norms = False  # it quantizes a norm's rows as it makes them

    def __init__(self, precision: str) -> None:
        self.dtype = torch.int8 if precision == INT8 else torch.float8_e4m3fn

    def check(self, x: Tensor, weight: Tensor) -> None:
        """Declines through `require`."""

    def normed(self, x: Tensor, norm: Norm | None) -> Tensor:
        if norm is None:
            return x
        return ops.rms_norm(x, norm.weight, norm.eps) if norm.scale is None else ops.modulated_norm(x, *norm)

    def quantize(self, x: Tensor, norm: Norm | None, group: int) -> Quantized:
        return _quantized(self.normed(x, norm).flatten(0, -2), group, self.dtype)

    def prepare(self, weight: Tensor, group: int) -> Sequence[Tensor]:
        """What `multiply` takes for a weight. On an accelerator it is made once."""
        values, scales, _ = _quantized(weight, group, self.dtype)
        return values, scales * group

    def multiply(
        self, x: Quantized, weight: Sequence[Tensor], bias: Tensor | None, gelu: bool, dtype: torch.dtype
    ) -> Tensor:
        values, scales = weight
        return rescaled(x.values.float() @ values.float().T, x.scales, scales, bias, gelu, dtype)


def _quantized(rows: Tensor, group: int, dtype: torch.dtype) -> Quantized:
    return Quantized(*scaled(rotated(padded(rows).float(), group), dtype), group)
