"""RoPE on Ascend. The vendor asks for tables within [-1, 1], which a graph cannot show."""

import math
from collections.abc import Callable, Sequence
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
from rewriter.platforms.ascend.chip import Chip, widest
from rewriter.platforms.ascend.vendor import torch_npu


def _varying(cos: Tensor, sin: Tensor) -> list[int]:
    """The axes along which the tables vary. If there are none, any axis may be taken for the tokens'."""
    shapes = [(1,) * (4 - table.dim()) + tuple(table.shape) for table in (cos, sin)]
    return [axis for axis in range(3) if not all(same_size(shape[axis], 1) for shape in shapes)] or [1]


def _check(chip: Chip, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None:
    chip.require_floats(x, cos, sin)
    chip.require_operator("npu_rotary_mul")
    require(x.dim() <= 4, "it takes ranks up to 4")
    limits, sizes, most = chip.limits, chip.limits.rope_head_sizes, chip.limits.rope_samples_or_heads
    require(limits.rope_interleaves or not interleaved, f"{chip} has no interleaved mode")
    allowed = f"head sizes up to {sizes[-1]}" if len(sizes) > 1 else f"no other head size than {sizes[0]}"
    require(sizes[0] <= x.size(-1) <= sizes[-1], f"on {chip} it takes {allowed}")
    shape, varying = (1,) * (4 - x.dim()) + tuple(x.shape), _varying(cos, sin)
    counts = shape[:2] if varying == [0, 2] else [size for axis, size in enumerate(shape[:3]) if axis not in varying]
    if interleaved or limits.rope_counts_them_together:
        when = "for interleaved pairs" if interleaved else f"on {chip}"
        require(varying != [0, 2], f"{when}, it takes a table for each sample only if the tokens come before the heads")
        require(
            math.prod(counts) <= most, f"{when}, the number of samples times that of heads must be below {most + 1}"
        )
    require(all(count <= most for count in counts), f"it takes up to {most} samples and {most} heads")


def _run(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    # The call rounds its tables to x's dtype, so x is widened to keep an fp32 rotation.
    dtype, varying = widest(x, cos, sin), _varying(cos, sin)
    wide = with_rank(x, 4).to(dtype)
    shape = [size if axis in (*varying, 3) else 1 for axis, size in enumerate(wide.shape)]
    tables = [table.to(dtype).expand(shape) for table in (cos, sin)]
    if len(varying) > 1 and varying != [0, 2]:  # neighbouring axes, which become one long axis of tokens
        wide, *tables = (_as_tokens(y, varying) for y in (wide, *tables))
    cos, sin = (hoisted(table.contiguous()) for table in tables)
    out = torch_npu().npu_rotary_mul(wide, cos, sin, "interleave" if interleaved else "half")
    return out.view(x.shape).to(x.dtype)


def _check_addcmul(chip: Chip, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None:
    chip.require_floats(x, cos, sin)
    require(x.dim() < chip.limits.rank, f"it takes ranks below {chip.limits.rank}")


def _addcmul(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Three calls and no join: the pairs are swapped, and the sines carry the signs."""
    dtype, (pairs, axis) = widest(x, cos, sin), ((-1, 2), -1) if interleaved else ((2, -1), -2)
    wide, signs = x.to(dtype), torch.arange(-1, 2, 2, dtype=dtype, device=x.device)
    signed = (sin.unflatten(-1, pairs) * (signs if interleaved else signs[:, None])).flatten(-2)
    return torch.addcmul(wide * cos, wide.unflatten(-1, pairs).flip(axis).flatten(-2), hoisted(signed)).to(x.dtype)


def _as_tokens(x: Tensor, axes: list[int]) -> Tensor:
    merged = x.flatten(axes[0], axes[-1])
    return merged.unsqueeze(1) if axes == [1, 2] else with_rank(merged, 4)


def _joined(streams: Sequence[Tensor], cosines: Any, sines: Any, interleaved: bool, axis: int) -> tuple[Any, ...]:
    """`ops.rope`'s arguments for all streams together, which need one call and one pair of casts."""
    tables = [with_rank(table, 4) for table in (*cosines, *sines)]
    shape = [next((t.size(i) for t in tables if not same_size(t.size(i), 1)), 1) for i in range(4)]

    def join(parts: Sequence[Tensor]) -> Tensor:
        sizes = ([*shape[:axis], x.size(axis), *shape[axis + 1 :]][-x.dim() :] for x in streams)
        return torch.cat([part.expand(size) for part, size in zip(parts, sizes, strict=True)], axis)

    return torch.cat(list(streams), axis), join(cosines), join(sines), interleaved


def _check_joint(check: Callable[..., None], **args: Any) -> None:
    require(args["streams"][0].dim() <= 4, "it takes ranks up to 4")
    check(*_joined(**args))


def _run_joint(run: Callable[..., Tensor], **args: Any) -> Tensor:
    return run(*_joined(**args))


def _saves_calls(streams: Sequence[Tensor], cosines: Any, sines: Any, **_: Any) -> None:
    has_casts = all(widest(*operands) != streams[0].dtype for operands in zip(streams, cosines, sines, strict=True))
    require(has_casts, "joining the tables could cost as many calls as it saves")


def kernels(chip: Chip) -> list[Kernel]:
    def both(name: str, run: Any, check: Any, *is_worth_joining: Any) -> list[Kernel]:
        joint = Kernel(
            name, fused.joint_rope, partial(_run_joint, run), partial(_check_joint, check), *is_worth_joining
        )
        return [joint, Kernel(name, ops.rope, run, check)]

    vendors = both("npu_rotary_mul", _run, partial(_check, chip), _saves_calls)
    return [*vendors, *both("flip_addcmul", _addcmul, partial(_check_addcmul, chip))]
