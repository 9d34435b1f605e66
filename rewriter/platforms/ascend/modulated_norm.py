"""norm(x) * (1 + scale) + shift on Ascend."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from rewriter import ops
from rewriter.ir.kernel import Kernel
from rewriter.ir.nodes import arguments, same_size
from rewriter.ir.refusal import require
from rewriter.platforms.ascend import rms_norm
from rewriter.platforms.ascend.chip import Chip, widest


class _OverLayerNorm(Kernel):
    def concerns(self, node: Node) -> bool:
        return node.target == self.target and not arguments(node)["rms"]


class _OverRMSNorm(Kernel):
    def concerns(self, node: Node) -> bool:
        return node.target == self.target and arguments(node)["rms"]


def _tensors(x: Tensor, scale: Tensor, shift: Tensor, weight: Any, bias: Any, **_: Any) -> list[Any]:
    return [x, scale, shift, weight, bias]


def _in_one_dtype(args: dict[str, Any]) -> list[Any]:
    return [None if x is None else x.to(widest(*_tensors(**args))) for x in _tensors(**args)]


def _check(chip: Chip, **args: Any) -> None:
    chip.require_floats(*_tensors(**args))


def _check_adaln(chip: Chip, **args: Any) -> None:
    chip.require_operator(chip.limits.adaln)
    _check(chip, **args)
    require(args["x"].dim() >= 2, "it takes no vectors")


def adaln(name: str, **args: Any) -> Tensor:
    """Calls adaln, which has one scale and shift for each sample, and does not broadcast a batch of one."""
    x, (wide, scale, shift, weight, bias) = args["x"], _in_one_dtype(args)
    width, middle = x.size(-1), slice(1 - x.dim(), -1)
    per_sample = all(same_size(size, 1) for y in (scale, shift) for size in y.shape[middle])
    if per_sample:
        samples, wide = (x.size(0), *[1] * (x.dim() - 2)), wide.reshape(x.size(0), -1, width)
    else:  # each token becomes a sample
        samples, wide = tuple(x.shape[:-1]), wide.reshape(-1, 1, width)
    scale, shift = (y.expand(*samples, width).reshape(-1, width) for y in (scale, shift))
    out = getattr(torch.ops.mindiesd, name)(wide.contiguous(), scale, shift, weight, bias, args["eps"])
    return (out if name == "adaln" else out[0]).view(x.shape).to(x.dtype)


def _check_rms(chip: Chip, **args: Any) -> None:
    _check(chip, **args)
    rms_norm.check(chip, args["x"], None, args["eps"])  # the weight is given the input's dtype


def _norm_then_addcmul(eps: float, rms: bool, **args: Any) -> Tensor:
    """Three calls in the model's own dtype, where the plain form would cast up and down."""
    wide, scale, shift, weight, bias = _in_one_dtype(args)
    if rms:
        normed = rms_norm.run(wide, weight, eps)
        normed = normed if bias is None else normed + bias
    else:
        normed = F.layer_norm(wide, wide.shape[-1:], weight, bias, eps)
    return torch.addcmul(shift, normed, 1 + scale).to(args["x"].dtype)


def kernels(chip: Chip) -> list[Kernel]:
    op, name = ops.modulated_norm, chip.limits.adaln
    return [
        _OverLayerNorm(name, op, partial(adaln, name), partial(_check_adaln, chip), chip.require_convertible),
        _OverLayerNorm("addcmul", op, _norm_then_addcmul, partial(_check, chip)),
        _OverRMSNorm("npu_rms_norm", op, _norm_then_addcmul, partial(_check_rms, chip)),
    ]
