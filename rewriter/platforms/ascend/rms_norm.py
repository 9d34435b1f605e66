"""RMSNorm on Ascend, alone or together with the residual add before it."""

from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from rewriter import ops
from rewriter.ir.aliasing import Memory, between, is_opaque
from rewriter.ir.edit import SITES, origins, replace_all
from rewriter.ir.kernel import Kernel
from rewriter.ir.nodes import aten, is_tensor, same_shape, source_of, value
from rewriter.ir.prologue import hoisted
from rewriter.ir.refusal import require
from rewriter.platforms.ascend.chip import Chip
from rewriter.platforms.ascend.vendor import torch_npu


def check(chip: Chip, x: Tensor, weight: Tensor | None, eps: float) -> None:
    chip.require_floats(x, weight)
    chip.require_operator("npu_rms_norm")
    chip.require_rank(x, 2)
    is_one_dtype, least = weight is None or weight.dtype == x.dtype, chip.limits.norm_least_row_bytes
    require(is_one_dtype or chip.limits.norm_mixes_dtypes, f"{chip} needs the weight in the input's dtype")
    require(not least or x.size(-1) * x.element_size() >= least, f"{chip} needs rows of {least} bytes or more")


def _gamma(x: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return hoisted(torch.ones(int(x.size(-1)), dtype=x.dtype, device=x.device))
    return weight if weight.dtype == x.dtype else weight.float()


def run(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return torch_npu().npu_rms_norm(x, _gamma(x, weight), eps)[0]


def _check_add(chip: Chip, a: Tensor, b: Tensor, weight: Tensor | None, eps: float) -> None:
    chip.require_floats(a, b, weight)
    chip.require_operator("npu_add_rms_norm")
    chip.require_rank(a, 1)
    require(same_shape(a.shape, b.shape) and a.dtype == b.dtype, "the two addends differ in shape or dtype")
    require(weight is None or weight.dtype == a.dtype, "it needs the weight in the input's dtype")


def _run_add(a: Tensor, b: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    normed, _, total = torch_npu().npu_add_rms_norm(a, b, _gamma(a, weight), eps)
    return normed, total


class _AddThenNorm(Kernel):
    """A kernel that replaces the add before the norm too, and hands the sum to its other users."""

    def concerns(self, node: Node) -> bool:
        if node.target != self.target:
            return False
        add = source_of(node)
        return add.target == aten.add.Tensor and all(map(is_tensor, add.args)) and not add.kwargs

    def apply(self, node: Node) -> None:
        add = source_of(node)
        args = (*add.args, *node.args[1:])
        self.check(*value(args))
        require(all(user >= node for user in add.users), "the sum is needed before the norm")
        require(add not in node.args[1:], "the sum is its own weight")
        writes = Memory(node.graph).writes_to([add, *add.all_input_nodes])
        is_steady = not any(other in writes or is_opaque(other) for other in between(add, node))
        require(is_steady, "an addend may change before the norm")
        if self.run:
            replace_all([node, add], node, self.run, *args)
        for site in node.meta.get(SITES, ()):  # the sum is not rounded on its way into the norm
            site.nodes = [*origins([add]), *site.nodes] if site.nodes else site.nodes


def kernels(chip: Chip) -> list[Kernel]:
    return [
        _AddThenNorm("npu_add_rms_norm", ops.rms_norm, _run_add, partial(_check_add, chip)),
        Kernel("npu_rms_norm", ops.rms_norm, run, partial(check, chip)),
    ]
