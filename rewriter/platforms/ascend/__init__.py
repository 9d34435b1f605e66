"""Huawei Ascend NPUs: torch_npu's and MindIE-SD's fused calls, handed to MindieSDBackend."""

import dataclasses
import dis
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from itertools import pairwise
from typing import Any

import torch

from rewriter._torch import OpOverload
from rewriter._torch.dynamo import traced_code
from rewriter.errors import RewriteError
from rewriter.ir.kernel import Kernel
from rewriter.ir.nodes import dtype_name, is_tensor, value
from rewriter.ir.passes import Pass, Stage
from rewriter.ir.prologue import HOIST
from rewriter.ir.unit import Unit
from rewriter.ops.collectives import SHARD
from rewriter.plan.fallback import Fallback, Kind
from rewriter.platforms.ascend import (
    activations,
    as_written,
    attention,
    backends,
    cann,
    chosen_rows,
    eight_bit,
    gated_residual,
    launches,
    modulated_norm,
    norm_rope_concat,
    releases,
    rms_norm,
    rope,
    tables,
    tracing,
    vendor,
)
from rewriter.platforms.ascend.chip import Chip
from rewriter.platforms.ascend.limits import ALIASES, CHIPS
from rewriter.platforms.backends import EAGER, Backend, CompileFunction
from rewriter.platforms.platform import Capability, Machine, Platform, Target
from rewriter.platforms.plugins import versions


class Ascend(Platform):
    name = "ascend"
    aliases = ("npu",)
    device_type = "npu"
    chips = (*CHIPS, *ALIASES)

    def device(self) -> torch.device | None:
        return torch.device("npu") if vendor.device().available else None

    def capabilities(self) -> Sequence[Capability]:
        probes: list[Callable[[], Capability]] = [
            vendor.driver,
            vendor.cann,
            releases.matching,
            vendor.device,
            vendor.chip,
            vendor.mindie,
            vendor.mindie_attention,
            vendor.mindie_compile,
            vendor.triton,
        ]
        found = [probe() for probe in probes]
        has_a_chip = vendor.device().available and vendor.chip().available
        return [*found, *(cann.fused_forms(CHIPS[vendor.chip().detail]) if has_a_chip else ())]

    def set_up(self, target: Target) -> None:
        if not vendor.driver().available:
            raise RewriteError(
                f"the ascend platform needs torch_npu, but {vendor.driver().detail}. {releases.install_hint()} "
                "`find_matches` needs none of them."
            )
        vendor.mindie()  # CANN may look for mindiesd's operators only until its first launch

    def shortfalls(self, target: Target) -> Sequence[str]:
        chip = Chip.of(target)
        if chip.on_paper:
            return []
        if chip.name is None:
            return [f"{vendor.chip().detail}, so no vendor kernel is used; name the chip with `chip=`"]
        if not vendor.mindie().available:
            is_broken = vendor.is_installed("mindiesd")
            return [f"{vendor.mindie().detail}, so only torch_npu's kernels are used"] if is_broken else []
        if target.backend in ("auto", backends.MINDIE.name) and not vendor.mindie_compile().available:
            return [f"{vendor.mindie_compile().detail}, so rewritten graphs run as they are"]
        return []

    def machine(self, target: Target) -> Machine:
        chip = Chip.of(target)
        assumptions = []
        if chip.on_paper and not target.chip:
            assumptions.append(f"the chip is an {chip.limits.title}, since none was named or found")
        if chip.on_paper:
            assumptions.append("torch_npu and mindiesd 3.1.0 work, and Triton-Ascend is not installed")
        installed = versions(*filter(vendor.is_installed, ["torch_npu", "mindiesd"]), "triton-ascend")
        return Machine(chip.name or "", installed, assumptions, f"Ascend {chip.limits.title}")

    def while_tracing(self) -> AbstractContextManager[None]:
        return tracing.keeping_sizes_symbolic()

    def fake_result(self, operator: OpOverload, arguments: Any, result: Any) -> Any:
        return tracing.as_on_the_device(operator, arguments, result)

    def kernels(self, target: Target) -> Sequence[Kernel]:
        chip = Chip.of(target)
        groups = norm_rope_concat, chosen_rows  # first, or else their members' own kernels would be preferred
        files = (*groups, activations, rms_norm, modulated_norm, rope, attention, gated_residual, eight_bit)
        kernels = [kernel for file in files for kernel in file.kernels(chip)]
        return [dataclasses.replace(kernel, run=None) for kernel in kernels] if chip.on_paper else kernels

    def passes(self) -> Sequence[Pass]:
        dtypes = Pass("unsupported_dtypes", Stage.LOWER, _note_unsupported_dtypes)
        return [*as_written.passes(), dtypes, tables.PASS, *launches.PASSES]

    def backend(self) -> Backend:
        return backends.MINDIE if vendor.mindie_compile().available else EAGER

    def for_shared_graphs(self, users_own: CompileFunction) -> CompileFunction:
        return backends.for_shared_graphs(users_own)

    def stock_compiler(self) -> Any:
        return import_module("mindiesd.compilation").MindieSDBackend()

    def named_backends(self) -> Sequence[Backend]:
        return backends.NAMED


def _note_unsupported_dtypes(unit: Unit) -> None:
    """Reports complex and float64 arithmetic, which an NPU runs slowly, on the host or not at all."""
    inputs = filter(is_tensor, unit.graph.find_nodes(op="placeholder"))
    took_another_branch = all(value(x).device.type != "npu" for x in inputs) and _asks_for_a_device_type()
    left: dict[str, None] = {}
    for node in unit.graph.nodes:
        if node.op == "call_function" and is_tensor(node) and not node.meta.get(HOIST) and node.target != SHARD:
            dtype, is_a_python_float = value(node).dtype, value(node).is_cpu and not value(node).dim()
            if dtype.is_complex or (dtype == torch.float64 and not is_a_python_float and not took_another_branch):
                left[f"{dtype_name(dtype)} at {unit.place(node).source}"] = None
    if left:
        unit.plan.fallbacks.append(Fallback(Kind.DTYPE, f"arithmetic that an NPU lacks is left: {', '.join(left)}"))


def _asks_for_a_device_type() -> bool:
    """Whether the traced code reads `device.type`. Without torch_npu, no tensor can answer "npu"."""
    steps = (pair for code in traced_code() for pair in pairwise(dis.get_instructions(code)))
    return any(b.opname == "LOAD_ATTR" and b.argval == "type" and "device" in str(a.argval) for a, b in steps)
