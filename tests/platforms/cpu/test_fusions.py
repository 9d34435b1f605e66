"""Groups of ops as one C++ kernel: which are taken, which stay apart, and that the results hold."""

import copy

import pytest
import qwen
import torch
import torch.nn.functional as F
from helpers import Function, Spy, assert_within_policy, in_fp32, rewrite

import rewriter
from rewriter import ops
from rewriter.extend import Kernel
from rewriter.platforms.cpu import CPU, fusions, native_rows, toolchain

pytestmark = pytest.mark.skipif(toolchain.instruction_set() is None, reason="needs an x86-64 CPU with AVX2")


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(fusions, "LEAST_ELEMENTS", 0)


def groups(report):
    assert (report.near_misses, report.fallbacks) == ([], [])
    return sorted(site.op for site in report.fusions)


def declined(report):
    return " ".join(reason for site in report.matches for reason in site.declined.values())


def norm(x, weight=None, eps=1e-6):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def turn(x, angles):
    first, second = x.chunk(2, -1)
    return (x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()).to(x.dtype)


def joint_inputs(dtype=torch.float32):
    """Text, image, a weight, and angles for both. Every size is 6 but the image's tokens, so a wrong axis fits."""
    text, image, weight = torch.randn(6, 6, 6, 6), torch.randn(6, 12, 6, 6), torch.randn(6)
    return text.to(dtype), image.to(dtype), weight.to(dtype), torch.randn(18, 1, 6)


JOINED = {
    "each stream, then the join": lambda t, i, w, a: torch.cat([turn(norm(t, w), a[:6]), turn(norm(i), a[6:])], 1),
    "the join, then RoPE": lambda t, i, w, a: turn(torch.cat([norm(t, w), norm(i)], 1), a),
    "one table for all tokens": lambda t, i, w, a: turn(torch.cat([norm(t, w), norm(i)], 1), a[:6, 0]),
    "text without RoPE": lambda t, i, w, a: torch.cat([turn(norm(i, w), a[6:]), norm(t)], -3),
    "three streams": lambda t, i, w, a: turn(torch.cat([norm(t), norm(t * 2, w), norm(i[:, :6])], 1), a),
    "joined by sample": lambda t, i, w, a: turn(torch.cat([norm(t), norm(i[:, :6], w)]), a[:12, None]),
    "one stream": lambda t, i, w, a: turn(norm(i, w), a[6:]),
    "heads first": lambda t, i, w, a: turn(norm(t, w).transpose(1, 2), a[:6, 0]),
    "heads first before the norm": lambda t, i, w, a: turn(norm(t.transpose(1, 2), w), a[:6, 0]),
    "a norm across heads": lambda t, i, w, a: turn(norm(t.flatten(2), i[0, 0].flatten()).view(t.shape), a[:6]),
}


@pytest.mark.parametrize("name", JOINED)
def test_qk_norm_with_rope(name):
    report = rewrite(JOINED[name], *joint_inputs())
    assert groups(report) == ["norm_rope"]
    assert {(site.op, site.kernel) for site in report.matches} == {(op, "cpp_norm_rope") for op in ("rms_norm", "rope")}


def returns_the_norm(t, i, w, a):
    normed = norm(t, w)
    return turn(normed, a[:6]), normed


def writes_in_between(t, i, w, a):
    normed = norm(t, w)
    t.mul_(2)
    return turn(normed, a[:6])


APART = {
    "also returned": returns_the_norm,
    "part-way through": writes_in_between,
    "regrouped": lambda t, i, w, a: turn(norm(t, w).transpose(2, 3), a[:6]),
    "channels are regrouped": lambda t, i, w, a: turn(norm(t, w).transpose(-1, 0), a[:6]),
    "regrouped between": lambda t, i, w, a: turn(norm(t, w).view(6, 6, 3, 12), a[:12].view(6, 1, 12)),
}


@pytest.mark.parametrize("reason", APART)
def test_a_norm_that_rope_cannot_take_in(reason):
    report = rewrite(APART[reason], *joint_inputs())
    assert (groups(report), report.counts) == ([], {"rms_norm": 1, "rope": 1})
    assert reason in declined(report)


def test_a_rounding_between_the_two_is_kept():
    text, *_, angles = joint_inputs(torch.bfloat16)
    model = Function(lambda x: turn(norm(x).float(), angles[:6]))
    expected = model(text)
    assert_within_policy(rewriter.optimize(model, backend="eager")(text), expected)
    assert groups(rewriter.report(model)) == []


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda t, i, w, a: torch.cat([turn(t, a[:6]), turn(i, a[6:])], 1), ["joint_rope"]),
        (lambda t, i, w, a: torch.cat([turn(norm(t, eps=1), a[:6]), turn(norm(i), a[6:])], 1), ["joint_rope"]),
        (lambda t, i, w, a: torch.cat([turn(norm(t), a[:6]), turn(norm(t, w), a[6:12])], -1), ["norm_rope"] * 2),
        (lambda t, i, w, a: turn(torch.cat([norm(t), norm(t, w)], -1), a[:12].view(6, 1, 12)), []),
        (lambda t, i, w, a: torch.cat([norm(t), norm(i)], 1), []),
        (lambda t, i, w, a: turn(norm(t).permute(1, 2, 0, 3).contiguous().permute(1, 2, 0, 3), a[:6]), []),
    ],
    ids=["no norms", "two epsilons", "joined by channel", "RoPE across two norms", "no RoPE", "permuted for real"],
)
def test_only_the_part_that_fits_is_taken(function, expected):
    assert groups(rewrite(function, *joint_inputs())) == expected


def block_inputs(dtype=torch.float32):
    x, y = torch.randn(2, 2, 20, 20).to(dtype)
    return x, y, torch.randn(6, 2, 1, 20).to(dtype), torch.randint(2, (2, 20, 1))


def modulated(x, scale, shift):
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


def residual_then_norm(x, y, rows, index):
    total = x + rows[0] * y
    return modulated(total, rows[1], rows[2]), total


def by_token(x, y, rows, index):
    return residual_then_norm(x, y, [torch.where(index == 0, rows[i], rows[i + 3]) for i in range(3)], None)


def by_two_choices(x, y, rows, index):
    return modulated(x, torch.where(index == 0, rows[0], rows[1]), torch.where(index == 1, rows[2], rows[3]))


@pytest.mark.parametrize(
    ("function", "expected", "keeps_where"),
    [
        (residual_then_norm, ["residual_norm"], False),
        (by_token, ["residual_norm"], False),
        (lambda x, y, r, i: modulated(x + r[0] * y, y, r[1]), ["residual_norm"], False),
        (lambda x, y, r, i: norm(x + r[0] * y, r[3, 0, 0]) * (1 + r[1]) + r[2], ["residual_norm"], False),
        (lambda x, y, r, i: modulated(x, torch.where(i == 0, r[0], r[1]), r[2]), ["chosen_norm"], False),
        (lambda x, y, r, i: x + torch.where(i == 0, r[0], r[1]) * y, ["chosen_residual"], False),
        (by_two_choices, ["chosen_norm"], True),
        (lambda x, y, r, i: x + torch.where(i.mT == 0, r[0], r[1]) * y, [], True),  # a choice by channel
        (lambda x, y, r, i: modulated(x + r[0, ..., :1] * y, r[1], r[2]), [], False),  # one gate for all channels
        (lambda x, y, r, i: modulated(x, r[0], r[1]), [], False),
    ],
)
def test_residuals_norms_and_the_choice_of_row(function, expected, keeps_where):
    spy = Spy()
    assert groups(rewrite(function, *block_inputs(), backend=spy)) == expected
    assert ("aten.where" in spy.operators) == keeps_where


def test_a_residual_that_is_needed_before_its_norm_stays_apart():
    def function(x, y, rows, index):
        total = x + rows[0] * y
        return modulated(total, total.mean(1, keepdim=True), rows[2])

    report = rewrite(function, *block_inputs())
    assert groups(report) == []
    assert "needed before" in declined(report)


def test_a_residual_that_is_its_norms_own_scale():
    def function(x, y, rows, index):
        total = x + rows[0] * y
        return ops.modulated_norm(total, total, rows[1], None, None, 1e-6, False)

    assert groups(rewrite(function, *block_inputs())) == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_with_fp32_rows(dtype):
    def function(x, y, rows, index):
        total = (x.float() + rows[0] * y).to(dtype)
        return modulated(total.float(), rows[1], rows[2]).to(dtype), total

    x, y, rows, index = block_inputs(dtype)
    assert groups(rewrite(function, x, y, rows.float(), index)) == ["residual_norm"]


@pytest.mark.parametrize("options", [{"disable": ["norm_rope"]}, {"kernels": {"rope": "plain"}}])
def test_the_users_choice_keeps_a_group_apart(options):
    report = rewrite(JOINED["one stream"], *joint_inputs(), **options)
    assert (groups(report), {site.kernel for site in report.matches}) == ([], {"plain"})


def test_a_members_preferred_kernel_keeps_a_group_apart(monkeypatch):
    monkeypatch.setattr(CPU, "kernels", lambda *_: [Kernel("own", ops.rope, ops.rope.plain), *fusions.KERNELS])
    report = rewrite(JOINED["one stream"], *joint_inputs())
    assert {site.kernel for site in report.matches} == {"own", "plain"}


def test_small_tensors_stay_with_the_backend(monkeypatch):
    monkeypatch.undo()
    assert "too small" in declined(rewrite(residual_then_norm, *block_inputs()))


def test_qwen_image_edit_through_inductor_at_two_shapes():
    reference = qwen.tiny("edit", torch.bfloat16, head_size=32)
    model, precise = rewriter.optimize(copy.deepcopy(reference), strict=True), qwen.tiny("edit", head_size=32)
    precise.load_state_dict(reference.state_dict())
    for grid, text in [((3, 3), 17), ((8, 6), 9)]:  # as many text as image tokens at first
        inputs = qwen.inputs("edit", torch.bfloat16, grid=grid, text=text, valid=[3, 9])
        assert_within_policy(model(**inputs), reference(**inputs), precise(**in_fp32(inputs)))
    report = rewriter.report(model)
    assert report.counts == qwen.counts()
    assert groups(report) == sorted(["chosen_norm", "chosen_residual", *["norm_rope", "residual_norm"] * 2] * 2)
    assert sum(made.module.startswith("transformer_blocks") for made in report.compiles) == 1
    assert "cpp_norm_rope" in str(report).partition("Fusions")[2]


@pytest.mark.parametrize("wrong", [None, 0, 1])
def test_verify_checks_each_result_of_a_group(monkeypatch, wrong):
    def faulty(*args):
        return [x * 1.1 if index == wrong else x for index, x in enumerate(fusions.cpu_residual_norm(*args))]

    monkeypatch.setattr(CPU, "kernels", lambda *_: [Kernel("group", fusions.fused.residual_norm, faulty)])
    verdict = rewriter.verify(Function(by_token), block_inputs(torch.bfloat16), backend="eager")
    assert [(site.op, site.kernel, site.ok) for site in verdict.sites] == [
        (op, "group", wrong is None) for op in ("gated_residual", "modulated_norm")
    ]
    assert verdict.ok if wrong is None else (verdict.fault.blame, verdict.fault.name) == ("kernel", "group")


def test_the_operators_pass_opcheck():
    (text, image, weight, angles), (x, y, rows, index) = joint_inputs(), block_inputs()
    for operator, args in [
        (fusions.cpu_norm_rope, ([text, image], [weight, None], *[[angles[:6], None]] * 2, 0.1, 1, True, -3)),
        (fusions.cpu_residual_norm, (x, index == 0, list(rows[:2]), y, [rows[2]], [y], None, None, 0.1, False)),
    ]:
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


def test_a_mean_far_larger_than_the_spread():
    x, zeros = torch.randn(4, 3072) + 3e4, torch.zeros(3072)
    (actual,) = native_rows.residual_norm(x, None, [], None, [zeros], [zeros], None, None, 1e-5, False)
    assert_within_policy(actual, F.layer_norm(x, [3072]), F.layer_norm(x.double(), [3072]))
