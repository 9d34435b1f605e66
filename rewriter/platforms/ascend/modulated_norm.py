"""norm(x) * (1 + scale) + shift on Ascend."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from rewriter import ops
from rewriter.engine.kernel import Kernel
from rewriter.engine.nodes import arguments, same_size
from rewriter.engine.refusal import require
from rewriter.platforms.ascend import rms_norm
from rewriter.platforms.ascend.chip import Chip, widest


class _OverLayerNorm(Kernel):
    def concerns(self, node: Node) -> bool:
        return node.target == self.target and not arguments(node)["rms"]


class _OverRMSNorm(Kernel):
    def concerns(self, node: Node) -> bool:
        return node.target == self.target and arguments(node)["rms"]


def _in_one_dtype(*tensors: Any) -> list[Any]:
    return [None if x is None else x.to(widest(*tensors)) for x in tensors]


def _check_adaln(chip: Chip, name: str, x: Tensor, *args: Any) -> None:
    require(not chip.is_duo, "the 300I Duo has no AdaLayerNorm operator")
    chip.require_operator(name)
    chip.require_floats(x, *args[:4])
    require(x.dim() >= 2, "it takes no vectors")


def _adaln(name: str, x: Tensor, *args: Any) -> Tensor:
    """The operator has one scale and shift for each sample, and does not broadcast a batch of one."""
    wide, scale, shift, weight, bias = _in_one_dtype(x, *args[:4])
    width, middle = x.size(-1), slice(1 - x.dim(), -1)
    per_sample = all(same_size(size, 1) for y in (scale, shift) for size in y.shape[middle])
    if per_sample:
        samples, wide = (x.size(0), *[1] * (x.dim() - 2)), wide.reshape(x.size(0), -1, width)
    else:  # each token becomes a sample
        samples, wide = tuple(x.shape[:-1]), wide.reshape(-1, 1, width)
    scale, shift = (y.expand(*samples, width).reshape(-1, width) for y in (scale, shift))
    out = getattr(torch.ops.mindiesd, name)(wide.contiguous(), scale, shift, weight, bias, args[4])
    return (out if name == "adaln" else out[0]).view(x.shape).to(x.dtype)


def _check_rms(chip: Chip, x: Tensor, *args: Any) -> None:
    chip.require_floats(x, *args[:4])
    rms_norm.check(chip, x, None, args[4])  # the weight is given the input's dtype


def _norm_then_addcmul(x: Tensor, *args: Any) -> Tensor:
    """Three calls in the model's own dtype, where the plain form would cast up and down."""
    (wide, scale, shift, weight, bias), (eps, rms) = _in_one_dtype(x, *args[:4]), args[4:]
    if rms:
        normed = rms_norm.run(wide, weight, eps)
        normed = normed if bias is None else normed + bias
    else:
        normed = F.layer_norm(wide, x.shape[-1:], weight, bias, eps)
    return torch.addcmul(shift, normed, 1 + scale).to(x.dtype)


def kernels(chip: Chip) -> list[Kernel]:
    op, adaln = ops.modulated_norm, "adaln_v2" if chip.name == "a5" else "adaln"
    run, check = partial(_adaln, adaln), partial(_check_adaln, chip, adaln)
    return [
        _OverLayerNorm(adaln, op, run, check, chip.require_convertible),
        _OverLayerNorm("addcmul", op, _norm_then_addcmul, lambda *args: chip.require_floats(*args[:5])),
        _OverRMSNorm("npu_rms_norm", op, _norm_then_addcmul, partial(_check_rms, chip)),
    ]
