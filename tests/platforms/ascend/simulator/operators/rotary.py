"""Rotary position embedding."""

import torch
from torch import Tensor

from .. import CHIP
from .limits import require, require_between, require_dtype, require_float, require_shape
from .registry import kernel

# By rank. Rank 3 is the vendor's TND: packed tokens, with no batch axis.
_LAYOUTS = {3: ("SND",), 4: ("BNSD", "BSND", "SBND")}


@kernel("npu::npu_rotary_mul")
def rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> Tensor:
    _check_input(input, rotary_mode)
    _check_tables(input, r1, r2, rotary_mode)
    # The vendor rounds the tables to the input's dtype first, so fp32 tables buy no accuracy.
    cos, sin = (table.to(input.dtype).float() for table in (r1, r2))
    return rotate(input.float(), cos, sin, rotary_mode).to(input.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    if mode == "half":
        first, second = x.chunk(2, -1)
        rotated = torch.cat((-second, first), -1)
    else:
        rotated = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return x * cos + rotated * sin


def _check_input(x: Tensor, mode: str) -> None:
    require_float(x)
    require(mode in ("half", "interleave"), f"the mode must be 'half' or 'interleave', not {mode!r}")
    require_between("the rank", x.dim(), 3, 4)
    head_size = x.shape[-1]
    require(head_size % 2 == 0 and head_size < 896, f"the head size must be even and below 896: {head_size}")
    if CHIP == "duo":
        require(mode == "half", "the mode must be 'half'")
        require(x.dim() == 4, "the rank must be 4")
        require(head_size == 128, f"the head size must be 128, not {head_size}")


def _check_tables(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> None:
    require_shape("r2", sin, cos.shape)
    # The call does not name its layout, so it is enough that one reading of the axes is valid.
    require(
        any(_fits_layout(layout, x, cos, mode) for layout in _LAYOUTS[x.dim()]),
        f"no layout allows input {list(x.shape)} with tables {list(cos.shape)} in mode {mode!r}: "
        "the tables have the wrong shape, or there are too many samples or heads",
    )
    for table in (cos, sin):
        require_float(table)
        require(not (table.abs() > 1).any(), "table values must lie in [-1, 1]")
        if CHIP == "duo":
            require_dtype("the tables", table, x.dtype)


def _fits_layout(layout: str, x: Tensor, table: Tensor, mode: str) -> bool:
    sizes = dict(zip(layout, x.shape, strict=True))
    batch, heads = sizes.get("B", 1), sizes["N"]

    def is_shared_over(axes: str) -> bool:
        return table.shape == tuple(1 if axis in axes else sizes[axis] for axis in layout)

    if CHIP == "duo":
        return is_shared_over("BN") and max(batch, heads) <= 1000 and batch * heads <= 1024
    if mode == "interleave":
        return is_shared_over("BN") and batch * heads < 1000
    return any(map(is_shared_over, ("BN", "N", ""))) and max(batch, heads) < 1000
