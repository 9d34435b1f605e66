"""Each vendor call, through the real MindieSDBackend. The simulator raises on any call outside its contract."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, assert_refuses, rewrite
from machine import ADALN, BACKEND, MINDIESD, launched_by, needs_mindiesd, needs_norm_rope_concat, on_npu, only_a2
from simulator import CHIP, calls
from torch.nn.functional import scaled_dot_product_attention as sdpa

import rewriter
from rewriter import ops
from rewriter.api import preview
from rewriter.options import Options

UNMASKED = "attention_forward" if MINDIESD else "npu_fusion_attention"


def run(function, *args, **options):
    """The vendor's operators that the rewritten function runs, and the report's last site."""
    args = on_npu(args)
    report = rewrite(function, *args, backend="auto", after=lambda model: (calls.clear(), model(*args)), **options)
    assert (report.platform, report.backend) == ("ascend", BACKEND)
    return dict(calls), report.matches[-1]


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
    calls.clear()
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


@needs_mindiesd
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
    [({}, UNMASKED), ({"scale": 1}, UNMASKED), ({"is_causal": True}, "npu_fusion_attention")],
)
def test_scale_causal_and_grouped_heads(options, kernel):
    ran, site = run(
        lambda *qkv: sdpa(*qkv, enable_gqa=True, **options), torch.randn(2, 4, 5, 8), *torch.randn(2, 2, 2, 7, 8)
    )
    assert (ran, site.kernel) == ({"npu_fusion_attention": 1}, kernel)


@only_a2
@needs_mindiesd
def test_the_choice_of_attention(monkeypatch):
    qkv = torch.randn(3, 2, 4, 6, 8)
    assert run(sdpa, *qkv, kernels={"attention": "npu_fusion_attention"})[1].kernel == "npu_fusion_attention"
    assert run(sdpa, *qkv, kernels={"attention": "plain"})[1].kernel == "plain"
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

    assert_refuses("rms_norm", "last 2 axes", two_axes, *on_npu([torch.randn(2, 8, 8), torch.randn(8, 8)]))


def vendor_attention(layout="BSND", **options):
    def attend(q, k, v, *mask):
        return torch.ops.npu.npu_fusion_attention(q, k, v, 4, layout, None, None, *mask, **options)[0]

    return attend


@only_a2
@pytest.mark.parametrize("layout", ["BSND", "BNSD"])
@pytest.mark.parametrize("mask", [(), (torch.eye(4, dtype=torch.bool),)], ids=["unmasked", "masked"])
def test_the_vendors_attention_is_a_site_and_launches_once(layout, mask):
    attend, args = vendor_attention(layout, pre_tockens=65536), on_npu([*torch.randn(3, 2, 4, 4, 8), *mask])
    assert run(attend, *args)[1].op == "attention"
    model = rewriter.optimize(Function(attend))
    model(*args)
    assert launched_by(model, *args) == launched_by(attend, *args)


@only_a2
@pytest.mark.parametrize(
    ("reason", "options", "mask"),
    [
        ("window", {"next_tockens": 0}, torch.ones(4, 4).triu(1).bool()),
        ("sparse_mode", {"sparse_mode": 2}, torch.ones(2048, 2048).triu(1).bool()),
        ("layout", {"layout": "BSH"}, None),
    ],
)
def test_the_vendors_attention_with_more_than_sdpa_has_stays(reason, options, mask):
    qkv = torch.randn(3, 2, 4, 4, 8)
    args = on_npu([*(qkv.flatten(-2) if reason == "layout" else qkv), *([] if mask is None else [mask])])
    assert_refuses("attention", reason, vendor_attention(**options), *args)


def joint_attention(interleaved=True, heads_first=False, key_turn=1, key_eps=0.01, keep_value=False, weighted=True):
    """Streams are `[3, batch, tokens, width]`, as q, k and v."""

    def prepared(streams, weights, angles, part):
        parts = []
        for x, weight, angle in zip(streams, weights, angles, strict=True):
            x = x[part].unflatten(-1, (2, 8))
            if part < 2:
                angle = angle * key_turn if part and key_turn != 1 else angle
                x = F.rms_norm(x, (8,), weight[part] if weighted else None, key_eps if part else 0.01)
                x, angle = (x.transpose(1, 2), angle.transpose(0, 1)) if heads_first else (x, angle)
                x = ops.rope(x, angle.cos(), angle.sin(), interleaved)
            parts.append(x.transpose(1, 2) if heads_first and part == 2 else x)
        return torch.cat(parts, 2 if heads_first else 1) if len(parts) > 1 else parts[0]

    def attend(*args):
        q, k, v = (prepared(*args, part) for part in range(3))
        out = sdpa(q, k, v) if heads_first else sdpa(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
        return (out, v) if keep_value else out

    return attend


def joint_operands(lengths=(3, 5), dtype=torch.float32, table=(1, 8)):
    streams = [torch.randn(3, 2, tokens, 16).to(dtype) for tokens in lengths]
    return streams, [torch.randn(2, 8).to(dtype) for _ in lengths], [torch.randn(tokens, *table) for tokens in lengths]


@needs_norm_rope_concat
@pytest.mark.parametrize(
    ("options", "operands"),
    [
        ({}, {"dtype": torch.bfloat16}),
        ({"interleaved": False, "weighted": False}, {"dtype": torch.float16}),
        ({"heads_first": True}, {}),
        ({}, {"lengths": [4]}),
    ][: 4 if CHIP == "a2" else 1],
)
def test_norms_joins_and_rotations_are_one_call(options, operands):
    ran, _ = run(joint_attention(**options), *joint_operands(**operands))
    assert ran == {"norm_rope_concat": 1, "npu_fusion_attention": 1}


@only_a2
@needs_norm_rope_concat
@pytest.mark.parametrize(
    ("options", "operands"),
    [
        ({"key_turn": -1}, {}),
        ({"key_eps": 1.0}, {}),
        ({"keep_value": True}, {}),
        ({}, {"lengths": [2, 3, 4]}),
        ({}, {"table": (2, 8)}),
    ],
)
def test_look_alikes_of_that_call(options, operands):
    ran, _ = run(joint_attention(**options), *joint_operands(**operands))
    assert "norm_rope_concat" not in ran


@only_a2
def test_kernels_are_timed_by_the_devices_own_clock(monkeypatch, tmp_path):
    """On the simulator, that clock counts launches."""
    monkeypatch.setenv("REWRITER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("rewriter.compiler.trials.LEAST_ELEMENTS", 0)
    x = on_npu(torch.randn(2, 3, 8))
    model = Function(lambda x: F.rms_norm(x, [8]) + x[:, :1] * x.cos())
    (graph,) = preview(model, (x,), None, Options(preview=True)).parts[0].graphs
    assert graph.matches[0].seconds["npu_rms_norm"] == pytest.approx(1e-3)
    assert graph.matches[0].seconds["plain"] > 2e-3
    assert graph.matches[0].kernel == "npu_rms_norm"
