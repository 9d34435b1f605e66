"""Calls the C++ kernels that work token by token. The functions take the arguments of their fused ops."""

import ctypes
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from rewriter.platforms.cpu.native import (
    Strided,
    address,
    dense_like,
    dense_rows,
    fields,
    in_huge_pages,
    launch,
    strided,
)


class _NormRopeArgs(ctypes.Structure):
    _fields_ = (
        fields(Strided, "x out cos sin")
        + fields(c_void_p, "weight")
        + fields(c_int64, "size0 size1 size2 width norm_axes interleaved threads")
        + fields(c_double, "eps")
    )


class _ResidualNormArgs(ctypes.Structure):
    _fields_ = (
        fields(Strided, "x y total normed gate0 gate1 scale0 scale1 shift0 shift1 choice")
        + fields(c_void_p, "weight bias")
        + fields(c_int64, "size0 size1 size2 width wide_rows rms threads")
        + fields(c_double, "eps")
    )


def _sizes(x: Tensor) -> tuple[int, ...]:
    return (1,) * (4 - x.dim()) + tuple(x.shape)


def _in(dtype: torch.dtype, *tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else dense_rows(x.to(dtype)) for x in tensors]


def joint_buffer(streams: Sequence[Tensor], axis: int) -> Tensor:
    if len(streams) == 1:
        return dense_like(streams[0])
    shape = list(streams[0].shape)
    shape[axis] = sum(x.size(axis) for x in streams)
    return streams[0].new_empty(shape)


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
    joint = in_huge_pages(joint_buffer(streams, axis))
    places = joint.split([x.size(axis) for x in streams], axis)
    for x, out, *factors in zip(map(dense_rows, streams), places, weights, cosines, sines, strict=True):
        weight, cos, sin = _in(torch.float32, *factors)
        tensors, threads = map(strided, (x, out, cos, sin)), torch.get_num_threads()
        args = _NormRopeArgs(*tensors, address(weight), *_sizes(x), norm_axes, interleaved, threads, eps)
        if x.numel():
            launch("norm_rope", x.dtype, args)
    return joint


def residual_norm(
    x: Tensor,
    choice: Tensor | None,
    gate: Sequence[Tensor],
    y: Tensor | None,
    scale: Sequence[Tensor],
    shift: Sequence[Tensor],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
) -> list[Tensor]:
    """The norm's result unless `scale` is empty, then the residual's unless `gate` is."""
    normed, total = (in_huge_pages(x.new_empty(x.shape)) if rows else None for rows in (scale, gate))
    args = norm_arguments(x, choice, gate, y, scale, shift, weight, bias, eps, rms, total=total, normed=normed)
    launch("residual_norm", x.dtype, args)
    return [out for out in (normed, total) if out is not None]


def norm_arguments(x: Tensor, *rest: Any, total: Tensor | None = None, normed: Tensor | None = None) -> Any:
    """The C struct for the arguments of `residual_norm`. It keeps the tensors that it points to alive."""
    choice, gate, y, scale, shift, weight, bias, eps, rms = rest
    is_wide = any(row.dtype != x.dtype for row in (*gate, *scale, *shift))
    pairs = [rows[index] if rows else None for rows in (gate, scale, shift) for index in (0, -1)]
    tensors = [*_in(x.dtype, x, y), total, normed, *_in(torch.float32 if is_wide else x.dtype, *pairs), choice]
    affine = _in(torch.float32, weight, bias)
    args = _ResidualNormArgs(
        *map(strided, tensors), *map(address, affine), *_sizes(x), is_wide, rms, torch.get_num_threads(), eps
    )
    args.tensors = tensors, affine
    return args
