"""8-bit linears on the device: the vendor's calls, their launches, and copies of weights that are never stale."""

import copy
import gc
import weakref

import pytest
import qwen
import torch
from helpers import error
from machine import launched_by, on_npu, only_a2
from simulator import CHIP, calls, failing
from toys import Stack

import rewriter
from rewriter.lossy.weights import Slot, Weights
from rewriter.platforms.ascend import cann
from rewriter.platforms.ascend.limits import FUSED_INT8

pytestmark = pytest.mark.filterwarnings("ignore:.*they still run in")
HAS_FUSED_FORMS = CHIP in ("a2", "a3") and hasattr(torch.ops.npu, "npu_rotate_quant")


def stack(width=128, dtype=torch.bfloat16, **options):
    original = Stack(2, width=width).to("npu", dtype).eval()
    model = rewriter.optimize(copy.deepcopy(original), **{"precision": "int8", "strict": True, **options})
    return model, original, torch.randn(2, 20, width).to("npu", dtype)


@pytest.mark.skipif(CHIP == "duo", reason="it has no kernel")
@pytest.mark.parametrize("width", [128, pytest.param(40, marks=only_a2)])
def test_each_chip_gives_the_result_with_what_it_has(width):
    model, original, x = stack(width, torch.float16)
    assert 1e-3 < error(model(x), original(x)) < 0.02
    records = rewriter.report(model).precision
    assert {(x.dtype, x.kernel) for x in records} == {("int8", "npu_quant_matmul")}
    calls.clear()
    model(x)
    assert calls["npu_rotate_quant" if width == 128 and HAS_FUSED_FORMS else "npu_dynamic_quant"] == 4


@pytest.mark.skipif(CHIP != "a5", reason="only the 950 has fp8")
@pytest.mark.parametrize(("width", "dtype"), [(128, torch.bfloat16), (72, torch.float16)])  # an odd count of blocks
def test_fp8_is_mxfp8(width, dtype):
    model, original, x = stack(width, dtype, precision="fp8")
    assert 1e-3 < error(model(x), original(x)) < 0.04
    report = rewriter.report(model)
    assert ({(x.dtype, x.kernel) for x in report.precision}, report.fallbacks) == ({("fp8", "npu_quant_matmul")}, [])
    calls.clear()
    model(x)
    assert (calls["npu_dynamic_mx_quant"], calls["npu_quant_matmul"]) == (4, 4)


LACKS = {
    "duo": [("int8", torch.float16, "no int8 matmul")],
    "a2": [("fp8", torch.bfloat16, "has no fp8"), ("int8", torch.float32, "no float32")],
    "a3": [("fp8", torch.bfloat16, "has no fp8")],
    "a5": [("fp8", torch.float32, "no float32")],
}


@pytest.mark.parametrize(("precision", "dtype", "reason"), LACKS[CHIP])
def test_without_a_kernel_the_linears_stay_as_they_are(precision, dtype, reason):
    model, original, x = stack(dtype=dtype, precision=precision, strict=False)
    with pytest.warns(rewriter.RewriteWarning, match=f"stays in high precision.*{reason}"):
        result = model(x)
    assert all(reason in record.reason for record in rewriter.report(model).precision)
    assert torch.equal(result, rewriter.optimize(original)(x))
    assert launched_by(model, x) == launched_by(original, x)


@only_a2
def test_the_plain_form_can_be_asked_for():
    model, original, x = stack(dtype=torch.float32, kernels={"quantized_linear": "plain"})
    assert 1e-3 < error(model(x), original(x)) < 0.02
    assert {(x.dtype, x.kernel) for x in rewriter.report(model).precision} == {("int8", "plain")}


@only_a2
def test_a_kernel_that_fails_leaves_high_precision():
    failing.update(["aclnnQuantMatmulV5", "aclnnQuantMatmulV4", "aclnnRotateQuant", "aclnnDynamicQuant"])
    failing.update(f"aclnnDynamicQuantV{n}" for n in (2, 3, 4))
    model, original, x = stack(strict=False)
    try:
        with pytest.warns(rewriter.RewriteWarning, match="npu_quant_matmul"):
            assert error(model(x), original(x)) < 0.01
    finally:
        cann.fused_form.cache_clear()
    assert {(x.dtype, "left out" in x.reason) for x in rewriter.report(model).precision} == {("bfloat16", True)}
    assert launched_by(model, x).total() <= launched_by(original, x).total()


@only_a2
@pytest.mark.skipif(not HAS_FUSED_FORMS, reason="this torch_npu lacks the fused forms")
@pytest.mark.parametrize(
    ("symbol", "fused"),
    [("aclnnRotateQuant", {"npu_quant_matmul_gelu": 2}), ("aclnnFusedQuantMatmul", {"npu_rotate_quant": 4})],
)
def test_an_older_cann_costs_only_the_form_that_it_lacks(symbol, fused):
    cann.fused_form.cache_clear()
    failing.add(symbol)
    try:
        model, original, x = stack()
        assert 1e-3 < error(model(x), original(x)) < 0.02
        calls.clear()
        model(x)
        lacking = [x.detail for x in map(cann.fused_form, FUSED_INT8) if not x.available]
    finally:
        cann.fused_form.cache_clear()
    assert {name: calls[name] for name in FUSED_INT8 if calls[name]} == fused
    assert len(lacking) == 1 and symbol in lacking[0]
    assert {(x.dtype, x.kernel) for x in rewriter.report(model).precision} == {("int8", "npu_quant_matmul")}


@only_a2
def test_the_watch_misses_no_row_and_no_column():
    layers = torch.nn.ModuleList(torch.nn.Linear(16, 24) for _ in range(8)).npu()
    weights = Weights()
    for name, layer in layers.named_children():
        weights.watch(Slot(name, weakref.ref(layer), "weight"))
    assert not weights.forget_changed()
    layers[5].weight.data[:, 7] = 1
    layers[6].weight.data[8:16] = 1  # as a merge into the second of three joined projections
    layers[7].weight.data[9] = 1
    assert weights.forget_changed() == ["5", "6", "7"]


@only_a2
@pytest.mark.slow
@pytest.mark.skipif(not HAS_FUSED_FORMS, reason="this torch_npu lacks the fused forms")
def test_qwen_image_quantizes_each_input_once():
    original, inputs = qwen.tiny(dtype=torch.bfloat16, head_size=64).npu(), on_npu(qwen.inputs(dtype=torch.bfloat16))
    model = rewriter.optimize(copy.deepcopy(original), precision="int8", strict=True)
    assert error(model(**inputs)[0], original(**inputs)[0]) < 0.02
    calls.clear()
    launches = launched_by(model, **inputs)
    assert [calls[name] for name in ("npu_rotate_quant", "npu_quant_matmul", "npu_quant_matmul_gelu")] == [16, 20, 4]
    rewriter.optimize(original)(**inputs)
    lossless = launched_by(original, **inputs)
    # For each block, eight quantizations come and two GELUs go. For the step, the 24 weights are sampled and compared.
    assert launches.total() - lossless.total() <= 2 * 6 + 24 + 5, (launches - lossless, lossless - launches)


def merge_through_data(model):
    model.blocks[1].mlp[2].weight.data += on_npu(torch.ones(128, 256), torch.bfloat16) / 8


def write_one_column(model):
    model.blocks[0].mlp[0].weight.data[:, 77] = 1


def load(model):
    model.load_state_dict({name: x.flip(0) for name, x in model.state_dict().items()})


def offload(model):
    model.to("cpu").blocks[0].mlp[0].weight.data *= -1
    model.to("npu")


@only_a2
def test_no_copy_is_stale():
    model, original, x = stack()
    for change in (write_one_column, load, offload, merge_through_data):
        before = model(x)
        change(model), change(original)
        assert error(model(x), original(x)) < 0.03 < error(before, original(x)) / 2, change
    merge_through_data(model), merge_through_data(original)
    assert error(model.blocks[1](x), original.blocks[1](x)) < 0.03
    assert all(x.copy_bytes > 128 * 256 for x in rewriter.report(model).precision)
    model.to("cpu"), gc.collect()
    assert not any(x.copy_bytes for x in rewriter.report(model).precision)


@only_a2
def test_the_originals_can_be_held_on_the_host():
    model, original, x = stack(originals="host", max_error=0.05)
    for _ in range(3):
        assert error(model(x), original(x)) < 0.03
    assert {p.device.type for p in model.blocks.parameters() if p.dim() == 2} == {"cpu"}
    assert not any("Memcpy" in name for name in launched_by(model, x))
    report = rewriter.report(model)
    assert [(x.dtype, x.host_bytes) for x in report.precision] == [("int8", 2 * 128 * 256)] * 4 and not report.fallbacks
    assert error(model(x[:, :2]), original(x[:, :2])) < 0.01  # too few rows
    load(model), load(original)
    with pytest.warns(rewriter.RewriteWarning, match="not calibrated"):
        assert error(model(x), original(x)) < 0.03
    assert rewriter.find_matches(model, (x,)).counts == report.counts
    assert {p.device.type for p in rewriter.restore(copy.deepcopy(model).cpu()).parameters()} == {"cpu"}
    for each in (copy.deepcopy(model), model):
        assert torch.equal(rewriter.restore(each)(x), original(x))
