"""`torch_npu.npu_rms_norm`, which diffusers calls by itself wherever torch_npu is installed."""

import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from rewriter import ops
from rewriter.extend import Found, Match, Pattern, Rule, arguments, require, source_of


class _FirstResult(Pattern):
    """By name, because the operator exists only once torch_npu is imported."""

    def match(self, term: Any, found: Found) -> Iterator[Found]:
        if term.target is operator.getitem and term.args[1] == 0:
            call = source_of(term)
            if str(call.target) == "npu.npu_rms_norm.default":
                yield from found.cover([term, call]).bind("args", tuple(arguments(call).values()))


class VendorRMSNorm(Rule):
    op = ops.rms_norm
    pattern = _FirstResult()

    def check(self, m: Match) -> None:
        _, weight, _ = m.args
        require(weight.dim() == 1, f"the norm is over the last {weight.dim()} axes, not only the last")

    def result(self, m: Match) -> Tensor:
        return ops.rms_norm(*m.args)
