"""Groups of norms, RoPE and gates, each as one C++ kernel.

A gated residual with its norm is no faster than Inductor's loop. Without a backend, it saves full-size temporaries.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rewriter._torch.tensors import is_ordinary, size_hint
from rewriter.ir.kernel import Kernel
from rewriter.ir.nodes import broadcasts_to, same_shape, same_size
from rewriter.ir.refusal import require
from rewriter.ops import fused
from rewriter.ops.op import Op
from rewriter.platforms.cpu import native_rows, toolchain
from rewriter.platforms.cpu.operands import require_cpu_floats

LEAST_ELEMENTS = 1 << 17  # below this the call costs more than it saves

cpu_norm_rope = torch.library.custom_op(
    "rewriter::cpu_norm_rope", native_rows.norm_rope, mutates_args=(), device_types="cpu"
)
cpu_residual_norm = torch.library.custom_op(
    "rewriter::cpu_residual_norm", native_rows.residual_norm, mutates_args=(), device_types="cpu"
)


@cpu_norm_rope.register_fake
def _(streams: Sequence[Tensor], *args: Any) -> Tensor:
    return native_rows.joint_buffer(streams, args[-1])


@cpu_residual_norm.register_fake
def _(x: Tensor, choice: Any, gate: Any, y: Any, scale: Any, *args: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for rows in (scale, gate) if rows]


def _require_rows(x: Tensor, *others: Tensor | None) -> None:
    require(x.dim() in (2, 3, 4), "it takes ranks from 2 to 4")
    for rows in filter(torch.is_tensor, others):
        require_cpu_floats(rows)
        runs_along = rows.dim() > 0 and same_size(rows.size(-1), x.size(-1))
        require(runs_along and broadcasts_to(rows, x), "an operand does not have one value for each channel")
    toolchain.library(x.dtype)


def _is_large(*tensors: Tensor) -> None:
    elements = size_hint(sum(x.numel() for x in tensors))
    require(elements is None or elements >= LEAST_ELEMENTS, "the tensors are too small to gain")


def _check_norm_rope(
    streams: Sequence[Tensor], weights: Any, cosines: Any, sines: Any, norm_axes: int, **_: Any
) -> None:
    require_cpu_floats(*streams)
    for x, weight, cos, sin in zip(streams, weights, cosines, sines, strict=True):
        _require_rows(x, cos, sin)
        if weight is not None:
            require_cpu_floats(weight)
            require(same_shape(weight.shape, [math.prod(x.shape[-norm_axes:])]), "the weight is not one row")


def _norm_rope(cosines: Any, sines: Any, **args: Any) -> Tensor:
    cosines, sines = ([None if x is None else x.float() for x in table] for table in (cosines, sines))
    return cpu_norm_rope(cosines=cosines, sines=sines, **args)


def _check_residual_norm(
    x: Tensor, choice: Tensor | None, gate: Any, y: Any, scale: Any, shift: Any, weight: Any, bias: Any, **_: Any
) -> None:
    require_cpu_floats(x, y)
    require(y is None or same_shape(x.shape, y.shape), "the addends have different shapes")
    affine = [x for x in (weight, bias) if x is not None]
    _require_rows(x, *gate, *scale, *shift, *affine)
    require(all(x.dim() == 1 for x in affine), "the norm's weight or bias is not one row")
    if choice is not None:
        require(is_ordinary(choice) and choice.dtype == torch.bool, "the choice is no plain bool tensor")
        by_token = choice.dim() > 0 and same_size(choice.size(-1), 1) and broadcasts_to(choice, x)
        require(by_token, "the choice is not one for each token")


def _for_part(kernel: Kernel, op: Op, left_out: Callable[..., dict[str, Any]]) -> Kernel:
    """The kernel for a smaller group. `left_out` gives the arguments that turn its other parts off."""

    def adapted(step: Any) -> Callable[..., Any]:
        return lambda **args: step(**args, **left_out(**args))

    def run(**args: Any) -> Tensor:
        results = adapted(kernel.run)(**args)
        return results if isinstance(results, Tensor) else results[0]  # each smaller group has one

    return Kernel(kernel.name, op, run, adapted(kernel.check), adapted(kernel.worthwhile))


_NORM_ROPE = Kernel(
    "cpp_norm_rope", fused.norm_rope, _norm_rope, _check_norm_rope, lambda streams, **_: _is_large(*streams)
)
_RESIDUAL_NORM = Kernel(
    "cpp_residual_norm", fused.residual_norm, cpu_residual_norm, _check_residual_norm, lambda x, **_: _is_large(x)
)
_NO_NORM: dict[str, Any] = {"scale": [], "shift": [], "weight": None, "bias": None, "eps": 0.0, "rms": False}
KERNELS = [
    _NORM_ROPE,
    _for_part(
        _NORM_ROPE,
        fused.joint_rope,
        lambda streams, **_: {"weights": [None] * len(streams), "eps": 0.0, "norm_axes": 0},
    ),
    _RESIDUAL_NORM,
    _for_part(_RESIDUAL_NORM, fused.chosen_norm, lambda **_: {"gate": [], "y": None}),
    _for_part(_RESIDUAL_NORM, fused.chosen_residual, lambda **_: _NO_NORM),
]
