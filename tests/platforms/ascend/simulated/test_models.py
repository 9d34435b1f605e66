"""Real model classes on the device: their results, their compiles and their launches."""

import copy
from collections import Counter

import pytest
import qwen
import torch
import zoo
from helpers import Spy, assert_within_policy, in_fp32
from machine import ADALN, BACKEND, HAS_NORM_ROPE_CONCAT, MINDIESD, compiles, launched_by, on_npu, only_a2
from simulator import CHIP, calls, waits

import rewriter

BF16 = torch.bfloat16
CASES = {
    "a2": [("base", torch.float32, "npu"), ("edit", BF16, "cpu")],
    "a3": [("base", BF16, "npu")],
    "a5": [("edit", torch.float32, "npu")],
    "duo": [("edit", torch.float16, "npu")],
}


def expected_calls(dtype):
    sites = qwen.counts()
    ran = {"npu_gelu": sites["gelu_mlp"], "npu_rms_norm": sites["rms_norm"]}
    if CHIP == "duo":
        return ran
    ran |= {"npu_fusion_attention": sites["attention"]} | ({ADALN: sites["modulated_norm"]} if MINDIESD else {})
    if HAS_NORM_ROPE_CONCAT:
        return ran | {"npu_rms_norm": 1, "norm_rope_concat": sites["attention"]}
    return ran | {"npu_rotary_mul": sites["rope"] // (1 if dtype == torch.float32 else 2)}  # joined, to save casts


@pytest.mark.parametrize(("variant", "dtype", "device"), CASES[CHIP])
def test_every_site_reaches_a_vendor_operator(variant, dtype, device):
    reference = qwen.tiny(variant, dtype).to(device)
    precise = torch.nn.Module.float(copy.deepcopy(reference))
    model = rewriter.optimize(copy.deepcopy(reference), "auto" if device == "npu" else "ascend", check=False)
    for sizes in [{"grid": (4, 4), "text": 16, "valid": [16, 3]}, {"grid": (4, 6), "text": 9, "valid": [3, 9]}]:
        inputs = qwen.inputs(variant, dtype, **sizes)
        inputs = on_npu(inputs) if device == "npu" else inputs
        calls.clear()
        actual = model(**inputs)
        assert calls == expected_calls(dtype)
        assert_within_policy(actual, reference(**inputs), precise(**in_fp32(inputs)))
    report = rewriter.report(model)
    assert (report.platform, report.chip, report.backend, report.counts) == ("ascend", CHIP, BACKEND, qwen.counts())
    assert all(site.declined for site in report.matches if site.kernel in ("plain", "addcmul"))


def qwen_image(variant, padded):
    def inputs(text, height, width):
        return qwen.inputs(variant, grid=(height, width), text=text, valid=[2, text] if padded else None)

    return lambda: (qwen.tiny(variant), inputs)


def flux():
    model, given = zoo.flux()

    def inputs(text, height, width):
        positions = {"img_ids": torch.randn(height * width, 3), "txt_ids": torch.randn(text, 3)}
        return given | zoo.step((2, height * width, 64), (2, text, 32), **positions)

    return model, inputs


def wan():
    return zoo.wan()[0], lambda text, height, width: zoo.step((2, 16, 2, height, width), (2, text, 32))


@only_a2
@pytest.mark.parametrize(
    ("build", "mode"),
    [
        pytest.param(qwen_image("base", False), torch.no_grad, id="Qwen-Image"),
        pytest.param(qwen_image("edit", True), torch.inference_mode, id="Qwen-Image-Edit", marks=pytest.mark.slow),
        pytest.param(flux, torch.inference_mode, id="FLUX", marks=pytest.mark.slow),
        pytest.param(wan, torch.no_grad, id="Wan", marks=pytest.mark.slow),
    ],
)
def test_new_lengths_and_resolutions_compile_nothing(build, mode):
    reference, inputs = build()
    reference = torch.nn.Module.to(reference.eval(), "npu", BF16)
    precise = torch.nn.Module.float(copy.deepcopy(reference))
    model = rewriter.optimize(copy.deepcopy(reference), strict=True)
    with mode():
        model(**on_npu(inputs(16, 4, 4), BF16))
        before = compiles()
        for sizes in [(5, 4, 4), (23, 4, 6), (9, 8, 2)]:
            given = on_npu(inputs(*sizes), BF16)
            assert_within_policy(model(**given), reference(**given), precise(**in_fp32(given)))
        assert launched_by(model, **given).total() < 0.85 * launched_by(reference, **given).total()
    assert compiles() == before


def launches_for_each_block(model, inputs):
    """What one block less saves. The model is left without it."""
    model(**inputs)
    whole = launched_by(model, **inputs)
    del model.transformer_blocks[-1]
    return whole - launched_by(model, **inputs)


@only_a2
@pytest.mark.parametrize(
    ("variant", "mode", "disable", "eager", "most"),
    [
        ("base", torch.inference_mode, ["norm_rope_concat"], 68, 47),
        ("base", torch.no_grad, [], 68, 37 if HAS_NORM_ROPE_CONCAT else 47),
        ("edit", torch.inference_mode, ["norm_rope_concat"], 80, 55),
    ],
)
def test_launches_for_each_block(variant, mode, disable, eager, most):
    reference = qwen.tiny(variant, BF16, blocks=3).to("npu")
    model = rewriter.optimize(copy.deepcopy(reference), disable=disable, strict=True)
    inputs = on_npu(qwen.inputs(variant, BF16, valid=[3, 9]))
    with mode():
        assert launches_for_each_block(reference, inputs).total() == eager
        ours = launches_for_each_block(model, inputs)
        waits.clear()
        reference(**inputs)
        eager_waits = waits.total()
        model(**inputs)
    assert ours.total() <= most + 8 * (not MINDIESD)  # without adaln, each of four norms takes three launches
    assert ours["aclnnSilu"] <= 1 + (variant == "edit") and ours["aclnnEqScalar"] <= 1  # equal work is done once
    assert waits.total() == 2 * eager_waits


@only_a2
def test_autocast_keeps_its_casts_of_the_weights_as_long_as_in_eager():
    reference = qwen.tiny().to("npu")
    model = rewriter.optimize(copy.deepcopy(reference), strict=True)
    inputs = on_npu(qwen.inputs(valid=[3, 9]))
    for _ in range(2):
        exact = reference(**inputs)
        with torch.autocast("npu", BF16):
            assert_within_policy(model(**inputs), reference(**inputs), exact)
            assert launched_by(model, **inputs).total() < launched_by(reference, **inputs).total()
        for each in (model, reference):
            each.transformer_blocks[0].attn.to_v.weight.mul_(-3)


@only_a2
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_each_site_meets_the_accuracy_policy(dtype):
    """norm_rope_concat above all, which takes its tables in the model's dtype."""
    model = qwen.tiny(dtype=dtype, blocks=2, head_size=128)
    result = rewriter.verify(model.to("npu"), kwargs=on_npu(qwen.inputs(dtype=dtype, grid=(8, 8), valid=[3, 9])))
    assert (result.ok, result.fallbacks) == (True, [])
    assert Counter(site.op for site in result.sites) == qwen.counts()
    assert ("norm_rope_concat" in {site.kernel for site in result.sites}) == HAS_NORM_ROPE_CONCAT


@only_a2
def test_tables_and_masks_are_prepared_outside_the_block_and_never_stale():
    spy = Spy()
    reference = qwen.tiny().to("npu")
    model = rewriter.optimize(copy.deepcopy(reference), backend=spy)
    inputs = on_npu(qwen.inputs(valid=[3, 9]))
    model(**inputs)
    assert not spy.operators & {"aten.stack", "aten.bitwise_not", "aten.ones"}
    assert spy.dtypes <= {torch.float32, torch.bool}
    inputs["encoder_hidden_states_mask"].data[1, 4:] = False  # a write that torch does not count
    assert_within_policy(model(**inputs), reference(**inputs))

    def change_the_timestep(block, args, kwargs):
        kwargs["temb"].mul_(-2)

    for each in (model, reference):
        each.transformer_blocks[1].register_forward_pre_hook(change_the_timestep, with_kwargs=True)
    with torch.inference_mode():
        assert_within_policy(model(**inputs), reference(**inputs))


@only_a2
def test_diffusers_own_npu_attention():
    reference = qwen.tiny().to("npu")
    reference.set_attention_backend("_native_npu")
    try:
        model = rewriter.optimize(copy.deepcopy(reference))
        inputs = on_npu(qwen.inputs())
        assert_within_policy(model(**inputs), reference(**inputs))
        assert (rewriter.report(model).counts, rewriter.report(model).fallbacks) == (qwen.counts(), [])

        model, inputs = rewriter.optimize(model), on_npu(qwen.inputs(valid=[3, 9]))
        with pytest.warns(rewriter.RewriteWarning, match=r'attention_dispatch.py.*set_attention_backend\("native"\)'):
            assert_within_policy(model(**inputs), reference(**inputs))
        assert rewriter.report(model).counts["attention"] == 2
        assert launched_by(model, **inputs).total() < launched_by(reference, **inputs).total()
    finally:
        reference.set_attention_backend("native")  # diffusers also makes it the default for the process
