"""An edit model's modulation, which each token picks from two rows.

Picking for each token makes tensors as large as the activations. But tokens choose in long runs, one for each picture.
So they are cut into equal pieces that lie within a run, and each piece becomes a sample with rows of its own.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rewriter import ops
from rewriter.ir.kernel import Kernel
from rewriter.ir.nodes import same_size, with_rank
from rewriter.ir.prologue import hoisted
from rewriter.ir.refusal import require
from rewriter.ops import fused
from rewriter.platforms.ascend import modulated_norm
from rewriter.platforms.ascend.chip import Chip

_LARGE = 1 << 22  # elements; smaller activations are not worth a wait for the device


@torch.library.custom_op("rewriter::npu_piece_length", mutates_args=())
def _piece_length(choice: Tensor, width: int) -> Tensor:
    """The most tokens for which no piece holds both choices. It is on the host, and a block's sites share it."""
    length = 1
    if choice.numel() * width >= _LARGE:
        chosen = choice.cpu()
        starts = (chosen[:, 1:] != chosen[:, :-1]).any(0).nonzero()[:, 0] + 1
        length = math.gcd(choice.size(1), *starts.tolist())
    return torch.tensor([length], device="cpu")


@_piece_length.register_fake
def _(choice: Tensor, width: int) -> Tensor:
    return torch.empty(1, dtype=torch.int64, device="cpu")


def _in_pieces(x: Tensor, length: Tensor) -> Tensor:
    return x.reshape(-1, int(length), x.size(2))


def _by_piece(x: Tensor, choice: Tensor, length: Tensor, rows: Sequence[Tensor]) -> Tensor:
    firsts = choice[:, :: int(length)]
    picked = torch.where(firsts, rows[0], rows[1]) if len(rows) > 1 else rows[0]
    return picked.expand(x.size(0), firsts.size(1), x.size(2)).reshape(-1, 1, x.size(2))


@torch.library.custom_op("rewriter::npu_chosen_norm", mutates_args=())
def _norm(
    x: Tensor,
    choice: Tensor,
    length: Tensor,
    scale: Sequence[Tensor],
    shift: Sequence[Tensor],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    operator: str,
) -> Tensor:
    rows = {"scale": _by_piece(x, choice, length, scale), "shift": _by_piece(x, choice, length, shift)}
    out = modulated_norm.adaln(operator, x=_in_pieces(x, length), **rows, weight=weight, bias=bias, eps=eps)
    return out.view(x.shape)


@torch.library.custom_op("rewriter::npu_chosen_residual", mutates_args=())
def _residual(x: Tensor, choice: Tensor, length: Tensor, gate: Sequence[Tensor], y: Tensor) -> Tensor:
    out = ops.gated_residual.plain(_in_pieces(x, length), _by_piece(x, choice, length, gate), _in_pieces(y, length))
    return out.to(x.dtype).contiguous().view(x.shape)


def _like_x(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


_norm.register_fake(_like_x)
_residual.register_fake(_like_x)


def _choosing(x: Tensor, choice: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    choice = with_rank(choice, 3)
    return x, choice, hoisted(_piece_length(choice, x.size(2)))


def _check(chip: Chip, x: Tensor, choice: Tensor | None, rows: Sequence[Tensor]) -> None:
    require(not chip.replays, "it reads the choice on the host, which a replayed graph cannot")
    chip.require_floats(x, *rows)
    require(x.dim() == 3 and x.is_contiguous(), "it takes contiguous tensors of rank 3")
    is_by_token = choice is not None and choice.dim() > 1 and same_size(choice.size(-2), x.size(1))
    require(is_by_token and same_size(choice.size(-1), 1), "the choice is not one for each token")  # type: ignore[union-attr]
    require(all(row.dim() < 2 or same_size(row.size(-2), 1) for row in rows), "the rows themselves differ by token")


def _check_norm(chip: Chip, x: Tensor, choice: Tensor | None, scale: Any, shift: Any, rms: bool, **args: Any) -> None:
    chip.require_operator(chip.limits.adaln)
    require(not rms, "it takes no RMSNorm")
    chip.require_floats(args["weight"], args["bias"])
    _check(chip, x, choice, [*scale, *shift])


def _check_residual(chip: Chip, x: Tensor, choice: Tensor | None, gate: Sequence[Tensor], y: Tensor) -> None:
    _check(chip, x, choice, gate)


def _run_norm(operator: str, x: Tensor, choice: Tensor, rms: bool, **args: Any) -> Tensor:
    return _norm(*_choosing(x, choice), *map(args.get, ("scale", "shift", "weight", "bias", "eps")), operator)


def _run_residual(x: Tensor, choice: Tensor, gate: Sequence[Tensor], y: Tensor) -> Tensor:
    return _residual(*_choosing(x, choice), gate, y)


def kernels(chip: Chip) -> list[Kernel]:
    adaln = chip.limits.adaln
    return [
        Kernel(adaln, fused.chosen_norm, partial(_run_norm, adaln), partial(_check_norm, chip)),
        Kernel("addcmul_by_piece", fused.chosen_residual, _run_residual, partial(_check_residual, chip)),
    ]
