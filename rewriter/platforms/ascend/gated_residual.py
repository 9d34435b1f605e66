"""x + gate * y on Ascend. The plain form is one call already; MindIE-SD's is a Triton kernel."""

from functools import partial

import torch
from torch import Tensor

from rewriter import ops
from rewriter.ir.kernel import Kernel
from rewriter.ir.nodes import same_size
from rewriter.ir.refusal import require
from rewriter.platforms.ascend import vendor
from rewriter.platforms.ascend.chip import Chip


def _check(chip: Chip, x: Tensor, gate: Tensor, y: Tensor) -> None:
    chip.require_operator("residual_gate_add")
    chip.require_floats(x, gate, y)
    require(x.dim() == 3, "it takes tensors of rank 3")
    require(gate.dim() < 2 or same_size(gate.size(-2), 1), "it takes one gate for each sample, not for each token")


def _has_triton(chip: Chip, **_: Tensor) -> None:
    chip.require_convertible()
    triton = "Triton-Ascend is assumed to be missing" if chip.on_paper else vendor.triton().detail
    require(
        not chip.on_paper and vendor.triton().available,
        f"{triton}, and without it this call takes more launches than the plain form's one addcmul",
    )


def _run(x: Tensor, gate: Tensor, y: Tensor) -> Tensor:
    # The kernel indexes all three as contiguous, without checking.
    gate = gate.expand(x.size(0), 1, x.size(2)).contiguous()
    return torch.ops.mindiesd.residual_gate_add(x.contiguous(), y.contiguous(), gate)


def kernels(chip: Chip) -> list[Kernel]:
    return [Kernel("residual_gate_add", ops.gated_residual, _run, partial(_check, chip), partial(_has_triton, chip))]
