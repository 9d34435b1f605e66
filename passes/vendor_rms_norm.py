"""`torch_npu.npu_rms_norm`, which diffusers calls by itself wherever torch_npu is installed."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from rewriter import ops
from rewriter.extend import Found, Match, Pattern, Rule, arguments, require


class _VendorCall(Pattern):
    """By name, because the operator exists only once torch_npu is imported."""

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        if str(term.target) == "npu.npu_rms_norm.default":
            yield from found.cover([term]).bind("args", tuple(arguments(term).values()))


class VendorRMSNorm(Rule):
    op = ops.rms_norm
    pattern = _VendorCall()[0]

    def check(self, m: Match) -> None:
        _, weight, _ = m.args
        require(weight.dim() == 1, f"the norm is over the last {weight.dim()} axes, not only the last")

    def result(self, m: Match) -> Tensor:
        return ops.rms_norm(*m.args)
