"""Huawei Ascend NPUs: torch_npu's and MindIE-SD's fused calls, handed to MindieSDBackend."""

import dataclasses
from collections.abc import Sequence

import torch

from rewriter.backends import EAGER, Backend
from rewriter.engine.kernel import Kernel
from rewriter.engine.log import Fallback
from rewriter.engine.manager import Pass, Stage
from rewriter.engine.nodes import dtype_name, is_tensor, value
from rewriter.engine.prologue import HOIST
from rewriter.engine.unit import Unit
from rewriter.errors import RewriteError
from rewriter.platforms.ascend import (
    activations,
    attention,
    backends,
    gated_residual,
    modulated_norm,
    rms_norm,
    rope,
    vendor,
)
from rewriter.platforms.ascend.chip import Chip
from rewriter.platforms.platform import Capability, Platform, Target


class Ascend(Platform):
    name = "ascend"
    aliases = ("npu",)
    device_type = "npu"
    chips = (*vendor.CHIPS, *vendor.CHIP_ALIASES)

    def device(self) -> torch.device | None:
        if vendor.device().available:
            return torch.device("npu")
        return torch.device("cpu") if vendor.chip().available else None  # a chip with no device is simulated

    def capabilities(self) -> Sequence[Capability]:
        probes = [
            vendor.driver,
            vendor.device,
            vendor.chip,
            vendor.mindie,
            vendor.mindie_attention,
            vendor.mindie_compile,
        ]
        return [probe() for probe in probes]

    def set_up(self, target: Target) -> None:
        if not vendor.driver().available:
            release = torch.__version__.partition("+")[0]
            raise RewriteError(
                f"the ascend platform needs torch_npu, but {vendor.driver().detail}. Install CANN, then "
                f"`pip install torch_npu=={release} mindiesd`. `find_matches` needs neither."
            )
        if target.backend in ("auto", backends.MINDIE.name) and vendor.mindie_compile().available:
            backends.turn_off_unsafe_switches()

    def shortfalls(self, target: Target) -> Sequence[str]:
        chip = Chip.of(target)
        if chip.on_paper:
            return []
        if chip.name is None:
            return [f"{vendor.chip().detail}, so no vendor kernel is used; name the chip with `chip=`"]
        if not vendor.mindie().available:
            is_broken = vendor.is_installed("mindiesd")
            return [f"{vendor.mindie().detail}, so only torch_npu's kernels are used"] if is_broken else []
        if target.backend not in ("auto", backends.MINDIE.name):
            return []
        if not vendor.mindie_compile().available:
            return [f"{vendor.mindie_compile().detail}, so rewritten graphs run as they are"]
        if switches := backends.unsafe_switches_in_force():
            outcome = "rewritten graphs run as they are" if target.backend == "auto" else "results may be wrong"
            return [
                f"it is too late to turn off MindIE-SD's {', '.join(switches)}, so {outcome}; "
                "call optimize before anything else in the process compiles with MindieSDBackend"
            ]
        return []

    def kernels(self, target: Target) -> Sequence[Kernel]:
        chip = Chip.of(target)
        files = (activations, rms_norm, modulated_norm, rope, attention, gated_residual)
        kernels = [kernel for file in files for kernel in file.kernels(chip)]
        return [dataclasses.replace(kernel, run=None) for kernel in kernels] if chip.on_paper else kernels

    def passes(self) -> Sequence[Pass]:
        return [Pass("unsupported_dtypes", Stage.LOWER, _note_unsupported_dtypes)]

    def backend(self) -> Backend:
        is_safe = vendor.mindie_compile().available and not backends.unsafe_switches_in_force()
        return backends.MINDIE if is_safe else EAGER

    def named_backends(self) -> Sequence[Backend]:
        return backends.NAMED


def _note_unsupported_dtypes(unit: Unit) -> None:
    """An NPU runs these slowly, on the host or not at all."""
    left: dict[str, None] = {}
    for node in unit.graph.nodes:
        if node.op == "call_function" and is_tensor(node) and not node.meta.get(HOIST):
            dtype = value(node).dtype
            if dtype.is_complex or dtype == torch.float64:
                left[f"{dtype_name(dtype)} at {unit.place(node).source}"] = None
    if left:
        unit.log.events.append(Fallback("dtype", f"arithmetic that an NPU lacks is left: {', '.join(left)}"))
