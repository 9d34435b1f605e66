"""Convolutions in fp32, for a dtype that oneDNN lacks on this CPU. PyTorch's own fallback is far slower."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rewriter._torch import OpOverload
from rewriter._torch.operators import onednn_takes, schema
from rewriter.ir.kernel import TimedKernel
from rewriter.ir.nodes import aten, defaults, dtype_name, same_size, value
from rewriter.ir.refusal import require
from rewriter.ops.numerics import autocast_dtype
from rewriter.ops.op import AtenOp
from rewriter.ops.samples import Sample
from rewriter.platforms.cpu.operands import require_cpu_floats

NAME = "fp32_conv"
_BY_RANK = {
    1: (aten.conv1d.default, aten.conv1d.padding, aten.conv_transpose1d.default),
    2: (aten.conv2d.default, aten.conv2d.padding, aten.conv_transpose2d.input),
    3: (aten.conv3d.default, aten.conv3d.padding, aten.conv_transpose3d.input),
}


class _InHalfPrecision(TimedKernel):
    def concerns(self, node: Node) -> bool:
        return node.target == self.target and value(node).dtype in (torch.bfloat16, torch.float16)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> None:
    require(autocast_dtype(x.device) is None, "autocast would narrow its operands again")
    require_cpu_floats(x, weight, bias)


def _may_gain(x: Tensor, *_: Any) -> None:
    require(not onednn_takes(x.dtype), f"oneDNN has {dtype_name(x.dtype)} on this CPU, which takes less memory")


def _in_fp32(target: OpOverload, rank: int) -> Callable[..., Tensor]:
    """`target` in fp32, as a custom operator: tracing an fp32 convolution would tie the graph to a range of sizes."""
    channels = -1 - rank

    def empty(result: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
        axis = -1 if channels_last else channels
        return result.new_empty(result.movedim(channels, axis).shape, dtype=dtype).movedim(axis, channels)

    def widened(channels_last: bool, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
        wide = target(x.float(), weight.float(), None if bias is None else bias.float(), *geometry)
        return empty(wide, x.dtype, channels_last).copy_(wide)

    name = f"rewriter::cpu_{target.__name__.replace('.', '_')}"
    rest = re.sub(r"^.*?\(|=(\[.*?\]|[^,)]*)", "", str(schema(target)))  # without its name and defaults
    operator = torch.library.custom_op(name, widened, mutates_args=(), schema=f"(bool channels_last, {rest}")
    operator.register_fake(lambda channels_last, x, *args: empty(target(x, *args), x.dtype, channels_last))
    return lambda *args: operator(same_size(target(*args).stride(channels), 1), *args)


def _kernel(target: OpOverload, rank: int) -> TimedKernel:
    def plain(*args: Any) -> Tensor:
        return target(*args)

    def flops(**arguments: Any) -> int:
        """Each weight is used once for each place in the result, or in the input of a transposed convolution."""
        places: Tensor = arguments["input"] if "output_padding" in arguments else target(**arguments)
        return 2 * int(arguments["weight"].numel()) * places.numel() // places.shape[-1 - rank]

    plain.__name__ = target.overloadpacket.__name__
    op = AtenOp(target, plain)
    op.parameters = list(defaults(target))
    op.register_flops(flops)
    op.register_samples(lambda draw: [Sample((draw(draw.batch, 8, *[6] * rank), draw(8, 8, *[3] * rank), draw(8)))])
    return _InHalfPrecision(NAME, op, _in_fp32(target, rank), _check, _may_gain)


KERNELS = [_kernel(target, rank) for rank, targets in _BY_RANK.items() for target in targets]
