"""Qwen-Image through the real MindieSDBackend."""

import copy

import pytest
import qwen
import torch
from helpers import Spy, assert_within_policy, in_fp32
from mindiesd.compilation import CompilationConfig, MindieSDBackend
from simulator import CHIP, calls

import rewriter

CASES = {
    "a2": [("base", torch.float32), ("edit", torch.bfloat16)],
    "a3": [("base", torch.bfloat16)],
    "a5": [("edit", torch.float32)],
    "duo": [("edit", torch.float16)],
}


def expected_calls(dtype):
    sites = qwen.counts()
    ran = {"npu_gelu": sites["gelu_mlp"], "npu_rms_norm": sites["rms_norm"]}
    if CHIP != "duo":
        adaln = "adaln_v2" if CHIP == "a5" else "adaln"
        ran |= {
            adaln: sites["modulated_norm"],
            "npu_rotary_mul": sites["rope"]
            // (1 if dtype == torch.float32 else 2),  # where it saves casts, streams are joined
            "npu_fusion_attention": sites["attention"],
        }
    return ran


@pytest.mark.parametrize(("variant", "dtype"), CASES[CHIP])
def test_every_site_reaches_a_vendor_operator(variant, dtype):
    reference = qwen.tiny(variant, dtype)
    precise = torch.nn.Module.float(copy.deepcopy(reference))
    model = rewriter.optimize(copy.deepcopy(reference), "npu", strict=True)
    for sizes in [{"grid": (4, 4), "text": 16, "valid": [16, 3]}, {"grid": (4, 6), "text": 9, "valid": [3, 9]}]:
        inputs = qwen.inputs(variant, dtype, **sizes)
        calls.clear()
        actual = model(**inputs)
        assert calls == expected_calls(dtype)
        assert_within_policy(actual, reference(**inputs), precise(**in_fp32(inputs)))
    report = rewriter.report(model)
    assert (report.platform, report.backend, report.counts) == ("ascend", "mindiesd", qwen.counts())
    assert all(site.declined for site in report.matches if site.kernel in ("plain", "addcmul"))
    assert not (CompilationConfig.enable_freezing or CompilationConfig.fusion_patterns.enable_fast_gelu)


@pytest.mark.skipif(CHIP != "a2", reason="the same on every chip")
def test_tables_and_masks_are_prepared_outside_the_block_and_never_stale():
    spy = Spy()
    reference = qwen.tiny()
    model = rewriter.optimize(
        copy.deepcopy(reference), "ascend", backend=lambda *graph: spy(*graph) and MindieSDBackend()(*graph)
    )
    inputs = qwen.inputs(valid=[3, 9])
    model(**inputs)
    assert not spy.operators & {"aten.stack", "aten.bitwise_not", "aten.ones"}
    assert spy.dtypes <= {torch.float32, torch.bool}
    inputs["encoder_hidden_states_mask"].data[1, 4:] = False  # a write that torch does not count
    assert_within_policy(model(**inputs), reference(**inputs))
