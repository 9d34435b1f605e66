"""GELU and SwiGLU on Ascend. The linears around them are the device's own matmuls already."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Node

from rewriter import ops
from rewriter.ir.edit import replace
from rewriter.ir.kernel import Kernel
from rewriter.ir.nodes import arguments, aten, source_of, value
from rewriter.ir.refusal import require
from rewriter.ops.gelu_mlp import between_linears
from rewriter.platforms.ascend.chip import Chip
from rewriter.platforms.ascend.vendor import torch_npu

_SPLITS = (aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default)


def _check(chip: Chip, name: str, x: Tensor, **_: Any) -> None:
    chip.require_floats(x)
    chip.require_operator(name)
    chip.require_rank(x)


def _gelu(x: Tensor) -> Tensor:
    return torch_npu().npu_gelu(x, approximate="tanh")


def _fast_gelu(x: Tensor) -> Tensor:
    return torch_npu().npu_fast_gelu(x)


def _check_swiglu(chip: Chip, both: Tensor) -> None:
    _check(chip, "npu_swiglu", both)
    require(both.is_contiguous(), "it takes contiguous tensors")


def _swiglu(both: Tensor) -> Tensor:
    return torch_npu().npu_swiglu(both, -1)


class _OnHalves(Kernel):
    """A kernel that takes the tensor that was split in two. Joining separate ones would cost the call it saves."""

    def apply(self, node: Node) -> None:
        gate, up, activation = arguments(node).values()
        require(activation == "silu", "it has no other activation than SiLU")
        is_split = gate.target is up.target is operator.getitem and gate.args[0] is up.args[0]
        split = source_of(gate) if is_split else gate
        require(
            is_split and split.target in _SPLITS and len(value(split)) == 2, "gate and up are not halves of one tensor"
        )
        both = source_of(split)
        require(arguments(split)["dim"] in (-1, value(both).dim() - 1), "the halves are not of the last axis")
        require(gate.args[1] == 0, "the gate is the second half of the tensor, and it needs the gate to be the first")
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
        _OnHalves("npu_swiglu", ops.swiglu, _swiglu, partial(_check_swiglu, chip)),
    ]
