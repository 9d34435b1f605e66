"""`torch_npu.npu_rms_norm`, which diffusers calls by itself wherever torch_npu is installed."""

from torch import Tensor

from rewriter import ops
from rewriter.extend import Match, Rule, require

from ..patterns.vendor_call import VendorCall


class VendorRMSNorm(Rule):
    op = ops.rms_norm
    pattern = VendorCall(["npu.npu_rms_norm.default"])[0]

    def check(self, m: Match) -> None:
        _, weight, _ = m.args
        require(weight.dim() == 1, f"the norm is over the last {weight.dim()} axes, not only the last")

    def result(self, m: Match) -> Tensor:
        return ops.rms_norm(*m.args)
