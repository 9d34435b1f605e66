"""diffusers' own Qwen-Image, unmodified."""

import copy
import warnings

import pytest
import qwen
import torch
from helpers import Spy, assert_within_policy, error, in_fp32

import rewriter


def check(model, reference, inputs):
    exact = torch.nn.Module.float(copy.deepcopy(reference))(**in_fp32(inputs))
    assert_within_policy(model(**inputs), reference(**inputs), exact)


def pair(variant="base", dtype=torch.float32, backend="eager", **sizes):
    reference = qwen.tiny(variant, dtype, **sizes)
    return rewriter.optimize(copy.deepcopy(reference), backend=backend, strict=True), reference


@pytest.mark.parametrize(
    ("variant", "dtype"),
    [
        ("base", torch.float16),
        ("edit", torch.bfloat16),
        *(pytest.param(variant, torch.float32, marks=pytest.mark.slow) for variant in ("edit", "layered")),
    ],
)
def test_padded_batches(variant, dtype):
    spy = Spy()
    model, reference = pair(variant, dtype, spy, heads=4, head_size=32)
    check(model, reference, qwen.inputs(variant, dtype, valid=[3, 9]))
    report = rewriter.report(model)
    assert (report.counts, report.near_misses, report.fallbacks) == (qwen.counts(), [], [])
    assert not any(dtype.is_complex for dtype in spy.dtypes)


@pytest.mark.slow
def test_the_tuned_path_through_inductor():
    model, reference = pair("edit", torch.bfloat16, "auto", heads=4, head_size=32)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*complex")
        for grid, text in [((4, 6), 9), ((8, 8), 21)]:
            check(model, reference, qwen.inputs("edit", torch.bfloat16, grid=grid, text=text, valid=[3, 9]))
    report = rewriter.report(model)
    assert (report.counts, report.backend) == (qwen.counts(), "inductor")


def test_new_shapes_and_masks_compile_nothing():
    spy = Spy()
    model, reference = pair(backend=spy, blocks=5)
    check(model, reference, qwen.inputs(grid=(4, 4), text=16, valid=[16, 16]))  # equal sizes, all-true mask
    assert len(spy.graphs) == 3  # the block, txt_norm and norm_out
    for grid, text, valid in [
        ((4, 4), 16, [3, 9]),
        ((4, 6), 7, [7, 2]),
        ((6, 4), 7, [7, 2]),
        ((8, 8), 215, [10, 20]),
    ]:
        check(model, reference, qwen.inputs(grid=grid, text=text, valid=valid))
    assert len(spy.graphs) == 3
    check(model, reference, qwen.inputs(batch=1))
    assert len(spy.graphs) == 6
    assert rewriter.report(model).counts == qwen.counts(5)


def test_samples_do_not_affect_each_other():
    model, reference = pair()
    inputs = qwen.inputs(valid=[3, 9])
    inputs["encoder_hidden_states"][0, 3:] = 1e3  # junk in the padding
    together = model(**inputs)[0]
    for row, length in enumerate([3, 9]):
        alone = {name: x[row : row + 1] if torch.is_tensor(x) else x for name, x in inputs.items()}
        alone["encoder_hidden_states"] = alone["encoder_hidden_states"][:, :length]
        del alone["encoder_hidden_states_mask"]
        assert error(together[row], reference(**alone)[0][0]) < 1e-5


def test_large_fp16_activations_stay_finite():
    model, reference = pair(dtype=torch.float16)
    inputs = qwen.inputs(dtype=torch.float16)
    inputs["hidden_states"] *= 1.5e4
    assert reference(**inputs)[0].isfinite().all()
    check(model, reference, inputs)


@pytest.mark.slow
def test_two_models_in_one_process():
    pairs = [pair(heads=2), pair(heads=3, head_size=32)]
    for norm in (block.attn.norm_q for model in pairs[1] for block in model.transformer_blocks):
        norm.eps = 0.5
    for model, reference in pairs * 2:
        check(model, reference, qwen.inputs())
