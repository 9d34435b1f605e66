"""Each vendor call, through the real MindieSDBackend. The simulator raises on any call outside its contract."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_refuses, rewrite
from simulator import CHIP, calls
from torch.nn.functional import scaled_dot_product_attention as sdpa

from rewriter import ops
from rewriter.review.doctor import examine

ADALN = "adaln_v2" if CHIP == "a5" else "adaln"
only_a2 = pytest.mark.skipif(CHIP != "a2", reason="the chips differ in limits, which other tests cover")


def run(function, *args, **options):
    """The vendor's operators that ran, and the report's only site."""
    calls.clear()
    report = rewrite(function, *args, platform="ascend", backend="auto", **options)
    assert report.backend == "mindiesd"
    return dict(calls), report.matches[-1]


def test_the_doctor_finds_every_kernel_right():
    diagnosis = examine("ascend", check=True)
    (checks,) = diagnosis.checks.values()
    assert [check for check in checks if check.verdict == "FAILED"] == []
    right = {check.kernel for check in checks if check.verdict == "ok"}
    assert right >= {"npu_gelu", "npu_rms_norm", "npu_add_rms_norm", "npu_rotary_mul", "attention_forward"}
    assert (right >= {ADALN, "npu_fusion_attention"}) == (CHIP != "duo")
    available = {capability.name: capability.available for capability in diagnosis.platforms["ascend"]}
    assert [name for name in available if not available[name]] == ["device"]


@only_a2
@pytest.mark.parametrize(
    ("tables", "axis", "rotations"),
    [([(4, 1, 8), (6, 1, 8)], 1, 1), ([(8,), (2, 6, 1, 8)], -3, 1), ([(4, 1, 8), (1, 8)], 2, 1), ([(8,), (8,)], -1, 2)],
)
def test_streams_are_joined_before_one_rotation(tables, axis, rotations):
    def joint(streams, angles):
        return torch.cat([ops.rope(x, a.cos(), a.sin(), False) for x, a in zip(streams, angles, strict=True)], axis)

    streams = [torch.randn(2, tokens if axis % 4 == 1 else 4, 4, 8).bfloat16() for tokens in (4, 6)]
    ran, site = run(joint, streams, [torch.randn(shape) for shape in tables])
    assert (ran, site.kernel, site.declined) == ({"npu_rotary_mul": rotations}, "npu_rotary_mul", {})


def mlp(x, w):
    return F.linear(F.gelu(F.linear(x, w), approximate="tanh"), w)


@only_a2
def test_fast_gelu_is_used_only_by_name():
    x, w = torch.randn(2, 8, 8)
    assert run(mlp, x, w)[0] == {"npu_gelu": 1}
    with pytest.raises(AssertionError):  # the result is another, and the comparison must notice
        run(mlp, x, w, kernels={"gelu_mlp": "npu_fast_gelu"})
    assert calls == {"npu_fast_gelu": 1}


def norm(x, w=None):
    return F.rms_norm(x, x.shape[-1:], w, 0.01)


def residual(x, w):
    total = x + x.sin()
    return norm(total, w), total


def early_residual(x, w):
    total = x + x.sin()
    return total.cos(), norm(total, w)


@only_a2
@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (lambda x, w: norm(x), "npu_rms_norm"),
        (lambda x, w: norm(x.transpose(0, 1), w).transpose(0, 1).reshape(-1), "npu_rms_norm"),
        (residual, "npu_add_rms_norm"),
        (early_residual, "npu_rms_norm"),
        (lambda x, w: norm(x + w, w), "npu_rms_norm"),
        (lambda x, w: norm(x[0, 0], w), None),
        (lambda x, w: norm(x.double()).float(), None),
    ],
)
@pytest.mark.filterwarnings("ignore::rewriter.RewriteWarning")
def test_rms_norm(function, operator):
    ran, site = run(function, torch.randn(2, 8, 8), torch.randn(8), strict=False)
    assert (ran, site.kernel) == ({operator: 1} if operator else {}, operator or "plain")


@pytest.mark.parametrize("shape", [(8, 1, 8), (1, 1, 8), (8, 8, 8), (8, 8), (8,)][: 5 if CHIP == "a2" else 1])
def test_each_sample_and_token_gets_its_own_modulation(shape):
    def modulate(x, scale, shift):
        return (F.layer_norm(x.float(), (8,), eps=0.1) * (1 + scale) + shift).type_as(x)

    ran, site = run(modulate, torch.randn(8, 8, 8).half(), *torch.randn(2, *shape))
    assert ran == ({} if CHIP == "duo" else {ADALN: 1})
    assert bool(site.declined) == (CHIP == "duo")


def halves(x, angle):
    a, b = x.chunk(2, -1)
    return torch.cat([a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin()], -1)


def neighbours(x, angle):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angle), angle)).flatten(-2)


@only_a2
@pytest.mark.parametrize("rope", [halves, neighbours])
@pytest.mark.parametrize("table", [(4, 1, 4), (4, 4), (4, 4, 1, 4), (4, 1, 4, 4), (4, 4, 4), (4,)])
def test_rope(rope, table):
    ran, site = run(rope, torch.randn(4, 4, 4, 8), torch.randn(table))
    declines = rope is neighbours and table == (4, 1, 4, 4)
    assert (ran, bool(site.declined)) == ({} if declines else {"npu_rotary_mul": 1}, declines)


@only_a2
def test_rope_on_part_of_the_head_and_past_the_limit():
    assert run(lambda x, angle: halves(x[..., :4], angle), torch.randn(3, 5, 8), torch.randn(5, 2))[0]
    ran, site = run(neighbours, torch.randn(40, 2, 30, 4), torch.randn(2, 1, 2))
    assert not ran
    assert "below 1000" in site.declined["npu_rotary_mul"]


def keep(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) > 0.4


MASKS = {
    "padding": (keep(2, 1, 1, 6), True),
    "per head": (keep(2, 4, 1, 6), True),
    "per head, shared by the batch": (keep(4, 6, 6), True),
    "square": (keep(6, 6), True),
    "an empty row": (keep(6, 6) & (torch.arange(6) != 2)[:, None], True),
    "minus infinity": (torch.where(keep(2, 1, 1, 6), 0, -torch.inf), False),
    "minus 10000": (torch.where(keep(2, 1, 1, 6), 0, -10000.0), False),
    "bias": (torch.linspace(-1, 1, 36).view(6, 6), False),
}


@only_a2
@pytest.mark.parametrize("name", MASKS)
def test_masks(name):
    mask, is_fused = MASKS[name]
    ran, site = run(sdpa, *torch.randn(3, 2, 4, 6, 8), mask)
    assert ran == ({"npu_fusion_attention": 1} if is_fused else {})
    assert is_fused or "additive" in site.declined["npu_fusion_attention"]


@only_a2
@pytest.mark.parametrize(
    ("options", "kernel"),
    [({}, "attention_forward"), ({"scale": 1}, "attention_forward"), ({"is_causal": True}, "npu_fusion_attention")],
)
def test_scale_causal_and_grouped_heads(options, kernel):
    ran, site = run(
        lambda *qkv: sdpa(*qkv, enable_gqa=True, **options), torch.randn(2, 4, 5, 8), *torch.randn(2, 2, 2, 7, 8)
    )
    assert (ran, site.kernel) == ({"npu_fusion_attention": 1}, kernel)


@only_a2
def test_the_choice_of_attention(monkeypatch):
    qkv = torch.randn(3, 2, 4, 6, 8)
    assert run(sdpa, *qkv, kernels={"attention": "npu_fusion_attention"})[1].kernel == "npu_fusion_attention"
    assert run(sdpa, *qkv, kernels={"attention": "plain"})[0] == {}
    monkeypatch.setenv("MINDIE_SD_FA_TYPE", "ascend_laser_attention")
    assert "MINDIE_SD_FA_TYPE" in run(sdpa, *qkv)[1].declined["attention_forward"]


@only_a2
@pytest.mark.parametrize(("gate", "ran"), [(0, {"npu_swiglu": 1}), (1, {})])
def test_swiglu_minds_which_half_is_the_gate(gate, ran):
    def swiglu(x):
        parts = x.chunk(2, -1)
        return F.silu(parts[gate]) * parts[1 - gate]

    operators, site = run(swiglu, torch.randn(2, 3, 8))
    assert operators == ran, site.declined


@only_a2
def test_the_vendors_unsafe_patterns_stay_off():
    ran, _ = run(
        lambda a, b: (a[:1] + b * b.cos(), F.gelu(a, approximate="tanh"), norm(a)), *torch.randn(2, 2, 3, 8).bfloat16()
    )
    assert ran == {"npu_rms_norm": 1}


@only_a2
def test_the_vendors_norm_over_two_axes_is_no_rms_norm():
    def two_axes(x, w):
        return torch.ops.npu.npu_rms_norm(x, w, 0.01)[0]

    assert_refuses("rms_norm", "last 2 axes", two_axes, torch.randn(2, 8, 8), torch.randn(8, 8), platform="ascend")
