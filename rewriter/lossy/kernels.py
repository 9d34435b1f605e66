"""Calls the kernels that were chosen for a switched linear or attention, in high precision or in 8 bits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rewriter import ops
from rewriter.errors import summary
from rewriter.ir.kernel import Kernel, call_with, named, suits
from rewriter.lossy.estimates import in_parts
from rewriter.lossy.switched import ALWAYS_ON, Input, Layer
from rewriter.numerics.liveness import require_live_devices
from rewriter.numerics.tolerance import TOLERANCE
from rewriter.ops import fused, quantized
from rewriter.ops.op import Op
from rewriter.plan.graph import BROKEN, PLAIN

_CHECKED_COLUMNS = 64  # of a linear's result, so that the plain form is quick


class Kernels:
    def __init__(self, offered: Sequence[Kernel]) -> None:
        self._offered = [kernel for kernel in offered if kernel.run]
        self._named = {(x.op, x.name): partial(_run, x) for x in reversed(self._offered)}
        self._suited: dict[object, Callable[..., Any]] = {}
        self._faults: dict[object, str] = {}

    def _call_if_suited(self, op: Op, name: str | None, *args: Any) -> Any:
        """By the named kernel, or with no name by any. It was chosen for a larger op, and may not suit this part."""
        tensors = [x for arg in args for x in (arg if isinstance(arg, list) else [arg]) if isinstance(x, Tensor)]
        shapes = tensors[0].dim(), *(x.shape if x.dim() < 3 else x.dim() for x in tensors[1:])  # without the tokens
        kind = op, name, shapes, *((x.dtype, x.device) for x in tensors)
        if kind not in self._suited:
            bare = [x.detach() if isinstance(x, Tensor) else x for x in args]
            found = (x for x in self._offered if x.op is op and name in (None, x.name) and suits(x.chosen(), bare))
            self._suited[kind] = next((partial(_run, kernel) for kernel in found), op.plain)
        return self._suited[kind](*args)

    def call(self, op: Op, name: str, operands: Sequence[Any]) -> Any:
        """By the kernel that was chosen for this very call."""
        return self._named.get((op, name), op.plain)(*operands)

    def normed(self, source: Input) -> Tensor:
        if source.normed is None and source.norm and source.x.numel():
            x, (scale, shift, *affine) = source.x, source.norm
            rows = [[x.new_zeros(x.size(-1)) if row is None else row.detach()] for row in (scale, shift)]
            source.normed = self._call_if_suited(
                fused.chosen_norm, None, x, None, *rows, *affine, source.eps, source.rms
            )
        return source.x if source.normed is None else source.normed

    def exactly(self, source: Input, layer: Layer) -> Tensor:
        x = self.normed(source)
        y = self._call_if_suited(ops.linear, layer.kernels.linear, x, layer.weight.to(x), layer.bias)
        return ops.gelu_mlp.plain(y, None, None, None, None) if layer.gelu else y

    def in_eight_bits(self, source: Input, layer: Layer) -> tuple[list[Callable[..., Any]], str]:
        """The functions for `Input.times`. If the kernels are not sound, they are the plain forms, with the reason."""
        functions = [
            self._named.get((op, name), op.plain) for op, name in zip(quantized.OPS, layer.kernels[1:], strict=True)
        ]
        x = source.x
        kind = layer.kernels, x.device, x.dtype, layer.weight.shape, layer.gelu, source.rows.bit_length() // 2
        if kind not in self._faults:
            self._faults[kind] = "" if set(layer.kernels[1:]) == {PLAIN} else _fault_of(functions, source, layer)
        return ([op.plain for op in quantized.OPS] if self._faults[kind] else functions), self._faults[kind]


def _run(kernel: Kernel, *args: Any) -> Any:
    assert kernel.run
    return call_with(kernel.run, named(kernel, args))


def _fault_of(functions: Sequence[Callable[..., Any]], source: Input, layer: Layer) -> str:
    """A graph's first call is checked in high precision. So these are compared with their own plain forms, here."""
    weight = layer.weight[:_CHECKED_COLUMNS].to(source.x)
    bias = None if layer.bias is None else layer.bias[:_CHECKED_COLUMNS]
    part = Layer(weight, bias, layer.gelu)
    try:
        ours = Input(source.x, source.precision, source.norm, source.eps, source.rms).times(
            part, source.group(), functions
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        require_live_devices(source.x, failure)
        return f"{BROKEN}: {summary(failure)}"
    parts = in_parts(quantized.normed(source.x, source.norm, source.eps, source.rms))
    plain = torch.cat([ALWAYS_ON.linear(Input(rows, source.precision), part) for rows in parts])
    exact = torch.cat([ops.linear(x.float(), weight.float(), None if bias is None else bias.float()) for x in parts])
    exact = ops.gelu_mlp.plain(exact, None, None, None, None) if layer.gelu else exact
    judgement = TOLERANCE.judge(ours, plain, exact)
    errors = f"{judgement.error:.1e}, where the {PLAIN} form's is {judgement.original_error:.1e}"
    return "" if judgement.is_right else f"{BROKEN}: its error is {errors}"
