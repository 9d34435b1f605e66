"""Asks CANN for its fused int8 forms. torch_npu defines a call whether or not the CANN below it has the operator."""

from collections.abc import Iterator
from functools import cache

import torch

from rewriter._torch.dispatch import on_fakes_alone, outside_tracing
from rewriter.errors import summary
from rewriter.numerics.liveness import require_live_devices
from rewriter.platforms.ascend import vendor
from rewriter.platforms.ascend.limits import Limits
from rewriter.platforms.platform import Capability

_SYMBOLS = {"npu_rotate_quant": "aclnnRotateQuant", "npu_quant_matmul_gelu": "aclnnFusedQuantMatmul"}
_SIZE = 128


@cache
def fused_form(name: str) -> Capability:
    """Makes one small call. A missing operator raises before anything is queued, and no other error is caught."""
    if not (found := vendor.operator(name)).available:
        return found
    cann = f"CANN {vendor.torch_npu().npu.utils.get_cann_version()}".strip()
    if name == "npu_rotate_quant" and "beta" in cann:  # a call with the wrong parameters could end the process
        return Capability(name, False, f"{_SYMBOLS[name]} may have other parameters in {cann}")
    try:
        with outside_tracing(), on_fakes_alone():
            _call(name)
    except RuntimeError as error:
        if not (_SYMBOLS[name] in str(error) and " not in " in str(error)):
            raise
        return Capability(name, False, f"{cann} has no {_SYMBOLS[name]}, so it takes two launches")
    return Capability(name, True, cann)


def fused_forms(limits: Limits) -> Iterator[Capability]:
    """For a diagnosis, in which a failure is a finding."""
    for name in (name for name in _SYMBOLS if name not in limits.lacks):
        try:
            yield fused_form(name)
        except RuntimeError as error:
            require_live_devices(torch.empty(0, device="npu"), error)
            yield Capability(name, False, f"it fails: {summary(error)}")


def _call(name: str) -> None:
    npu, square = vendor.torch_npu(), torch.ones(_SIZE, _SIZE, dtype=torch.float16, device="npu")
    if name == "npu_rotate_quant":
        npu.npu_rotate_quant(square, square, dst_dtype=torch.int8)
    else:
        values, scales = square.to(torch.int8), square[0].float()
        npu.npu_quant_matmul_gelu(values, values.t(), scales, scales, approximate="gelu_tanh")
