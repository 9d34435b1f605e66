"""GELU and SwiGLU on Ascend. The linears around them are the device's own matmuls already."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Node

from rewriter import ops
from rewriter.ir.aliasing import reshapes_in_place
from rewriter.ir.edit import replace, same_strides
from rewriter.ir.kernel import Kernel
from rewriter.ir.nodes import arguments, aten, same_shape, same_size, source_of, value
from rewriter.ir.refusal import require
from rewriter.ops.gelu_mlp import between_linears
from rewriter.platforms.ascend.chip import Chip
from rewriter.platforms.ascend.vendor import torch_npu

_SPLITS = (aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default, aten.tensor_split.sections)
_CUTS = (*_SPLITS, aten.slice.Tensor, aten.narrow.default)


def _check(chip: Chip, name: str, x: Tensor, **_: Any) -> None:
    chip.require_floats(x)
    chip.require_operator(name)
    chip.require_rank(x)


def _gelu(x: Tensor) -> Tensor:
    return torch_npu().npu_gelu(x, approximate="tanh")


def _fast_gelu(x: Tensor) -> Tensor:
    return torch_npu().npu_fast_gelu(x)


def _swiglu(both: Tensor) -> Tensor:
    return torch_npu().npu_swiglu(both.contiguous(), -1)


def _cut_from(part: Node) -> Node:
    """The tensor that `part` is a piece of, or else `part` itself."""
    cut = source_of(part) if part.target is operator.getitem else part
    return source_of(cut) if cut.target in _CUTS else part


def _is_half(part: Tensor, both: Tensor, which: int) -> bool:
    if not same_shape((*part.shape[:-1], 2 * part.size(-1)), both.shape) or not same_strides(part, both):
        return False
    return same_size(part.storage_offset() - both.storage_offset(), which * part.size(-1) * both.stride(-1))


class _OnHalves(Kernel):
    """A kernel that takes the tensor that was cut in two. Joining separate ones would cost the call it saves."""

    def apply(self, node: Node) -> None:
        gate, up, activation = arguments(node).values()
        require(activation == "silu", "it has no other activation than SiLU")
        both = _cut_from(gate)
        require(both is _cut_from(up) and both not in (gate, up), "gate and up are not halves of one tensor")
        places = [[_is_half(value(x), value(both), which) for which in (0, 1)] for x in (gate, up)]
        require(not places[0][1], "the gate is the second half of the tensor, and it needs the gate to be the first")
        require(places[0][0] and places[1][1], "gate and up are not the halves of the last axis")
        require(not reshapes_in_place(node.graph), "the graph changes a tensor's shape in place")
        self.check(value(both))
        if self.run:
            replace(node, self.run, both)


def kernels(chip: Chip) -> list[Kernel]:
    def in_mlp(name: str, activation: Callable[[Tensor], Tensor], approximation: str = "") -> Kernel:
        run, check = partial(between_linears, activation), partial(_check, chip, name)
        return Kernel(name, ops.gelu_mlp, run, check, approximation=approximation)

    return [
        in_mlp("npu_gelu", _gelu),
        in_mlp("npu_fast_gelu", _fast_gelu, "x * sigmoid(1.702 x), which differs from tanh GELU by up to 0.021"),
        _OnHalves("npu_swiglu", ops.swiglu, _swiglu, partial(_check, chip, "npu_swiglu")),
    ]
