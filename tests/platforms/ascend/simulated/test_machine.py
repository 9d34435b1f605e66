"""What rewriter finds on each simulated machine, and what it leaves behind there."""

import json

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, rewrite
from machine import ADALN, BACKEND, HAS_NORM_ROPE_CONCAT, IS_SOC_256, MINDIESD, in_a_new_process, on_npu, only_a2
from simulator import CHIP, calls

import rewriter
from rewriter.cli import doctor

HAS_MINDIE_ATTENTION = bool(MINDIESD) and not IS_SOC_256


def block(x):
    x = F.layer_norm(x, (8,)) * (1 + x[0]) + x[1]
    return F.scaled_dot_product_attention(x, x, x)


def test_the_doctor_finds_every_kernel_right(monkeypatch):
    monkeypatch.setattr(
        doctor, "SIZES", [(2, 11, 3, 128)]
    )  # the simulator is slow, and its limits are on the head size
    monkeypatch.setattr(doctor, "ROUNDS", 1)
    diagnosis = doctor.examine("ascend", check=True)
    checks = diagnosis.checks["ascend on npu"]
    assert [check for check in checks if check.verdict == "FAILED"] == []
    right = {check.kernel for check in checks if check.verdict == "ok"}
    assert right >= {"npu_gelu", "npu_rms_norm", "npu_add_rms_norm", "npu_rotary_mul"}
    assert ("npu_fusion_attention" in right, ADALN in right) == (CHIP != "duo", CHIP != "duo" and bool(MINDIESD))
    assert ("attention_forward" in right, "norm_rope_concat" in right) == (HAS_MINDIE_ATTENTION, HAS_NORM_ROPE_CONCAT)
    available = {capability.name for capability in diagnosis.platforms["ascend"] if capability.available}
    assert available >= {"torch_npu", "CANN", "device", "chip"}
    assert ("matching releases" in available) == torch.__version__.startswith("2.12.")
    assert ("MindIE attention" in available, "Triton-Ascend" in available) == (HAS_MINDIE_ATTENTION, False)


@pytest.mark.skipif(CHIP == "duo", reason="it has neither kernel in float32")
def test_the_platform_and_the_chip_are_found_and_reported():
    report = rewrite(block, on_npu(torch.randn(2, 2, 4, 8)), backend="auto")
    kernels = {
        ADALN if MINDIESD else "addcmul",
        "attention_forward" if HAS_MINDIE_ATTENTION else "npu_fusion_attention",
    }
    assert (report.backend, {site.kernel for site in report.matches}) == (BACKEND, kernels)
    stored = json.loads(json.dumps(report.to_dict()))
    assert (stored["platform"], stored["chip"], stored["assumptions"]) == ("ascend", CHIP, [])
    assert stored["versions"].get("mindiesd") == MINDIESD
    assert stored["versions"]["torch_npu"][:4] == stored["versions"]["torch"][:4]
    assert f"Chip: {CHIP}" in repr(report)


@only_a2
def test_a_preview_calls_no_vendor_operator_and_assumes_nothing_here():
    report = rewriter.find_matches(Function(block), (torch.randn(2, 2, 4, 8),), platform="ascend")
    assert (len(report.matches), calls, report.assumptions) == (2, {}, [])


@only_a2
@pytest.mark.parametrize("allowed", [None, True])
def test_the_processs_settings_are_as_they_were(tmp_path, allowed):
    code = f"""
import sys, torch, rewriter
from simulator import launches

def convolution():
    launches.clear()
    torch.conv2d(x, x)
    return sorted(name for name in launches if "Conv" in name)

x = torch.randn(2, 2, 4, 8).npu()
if {allowed}:
    torch.npu.config.allow_internal_format = True
before = convolution()
with torch.no_grad():
    rewriter.optimize(torch.nn.RMSNorm(8).npu(), strict=True)(x)
assert before == convolution() == (["aclop:Conv2D"] if {allowed} else ["aclnnConvolution"]), (before, convolution())
if compilation := sys.modules.get("mindiesd.compilation"):
    config = compilation.CompilationConfig
    assert config.enable_freezing and all(vars(config.fusion_patterns).values())
    assert not compilation.passes.once_flag.is_set()
print(bool(compilation))
"""
    assert in_a_new_process(tmp_path, code).split() == [str(bool(MINDIESD))]
