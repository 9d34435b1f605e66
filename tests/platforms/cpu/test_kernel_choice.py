import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, assert_within_policy, rewrite
from toys import COUNTS, Stack

import rewriter
from rewriter.platforms.cpu import toolchain

pytestmark = pytest.mark.skipif(toolchain.instruction_set() is None, reason="needs an x86-64 CPU with AVX2")


def attention_site(size=16, mask=None, dtype=torch.bfloat16, disable=(), kernels=None, **options):
    def attention(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, **options)

    qkv = torch.randn(3, 2, 2, 40, size).to(dtype)
    return assert_matches("attention", attention, *qkv, mask, disable=disable, kernels=kernels).matches[0]


@pytest.mark.parametrize(("seconds", "kernel"), [(0.5, "cpp_flash"), (0.99, "plain"), (2, "plain")])
def test_only_a_clear_winner_is_used(measured, seconds, kernel):
    measured(plain=1, cpp_flash=seconds)
    site = attention_site(mask=torch.rand(2, 1, 1, 40) > 0.5)
    assert site.kernel == kernel
    assert bool(site.declined) == (kernel == "plain")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"size": 20}, "head size of 20"),
        ({"dtype": torch.float64}, "float64"),
        ({"mask": torch.ones(40, 40).bool()}, "by query"),
        ({"mask": torch.zeros(1, 40).bfloat16()}, "additive"),
    ],
)
def test_the_kernel_declines_with_a_reason(measured, options, reason):
    measured(plain=1, cpp_flash=0.1)
    site = attention_site(**options)
    assert site.kernel == "plain"
    assert reason in site.declined["cpp_flash"]


def test_causal_attention_is_taken(measured):
    measured(plain=1, cpp_flash=0.1)
    assert attention_site(is_causal=True).kernel == "cpp_flash"


def test_the_users_choice_beats_the_measurement(measured):
    measured(plain=1, cpp_flash=5)
    assert attention_site(kernels={"attention": "cpp_flash"}).kernel == "cpp_flash"
    measured(plain=5, cpp_flash=1)
    assert attention_site(kernels={"attention": "plain"}).kernel == "plain"


def test_a_kernel_can_be_disabled(measured):
    measured(plain=1, cpp_flash=0.1)
    assert attention_site(disable=["cpp_flash"]).kernel == "plain"


def run_stack():
    model, x = Stack(width=128), torch.randn(2, 5, 128)
    expected = model(x)
    assert_within_policy(rewriter.optimize(model, backend="aot_eager", strict=True)(x), expected)
    return {site.kernel for site in rewriter.report(model).matches if site.op == "gelu_mlp"}


@pytest.mark.parametrize("winner", ["plain", "cpp_gemm", "onednn"])
def test_the_mlp_follows_the_measurement(measured, winner):
    measured(**{"plain": 1, "cpp_gemm": 1, "onednn": 1, winner: 0.5})
    assert run_stack() == {winner}


def test_each_linear_follows_the_measurement_for_its_rows(measured):
    winners = {2: "cpp_gemm", 77: "onednn", 256: "plain"}
    seconds = {"plain": 1, "cpp_gemm": 1, "onednn": 1}
    measured(lambda kind: seconds | {winner: 0.5 for rows, winner in winners.items() if f"[{rows}, 128]" in kind})

    def streams(weight, modulation, text, image):
        one_row = F.linear(modulation, weight)
        short = F.linear(text, weight)
        return one_row, short, F.linear(image, weight)

    report = rewrite(streams, *(torch.randn(rows, 128) for rows in (128, 2, 77, 256)))
    sites = sorted(report.tuned, key=lambda site: int(site.source.rpartition(":")[2]))
    assert [site.kernel for site in sites] == list(winners.values())
    assert "2.00 times the time of onednn" in sites[1].declined["cpp_gemm"]


def test_gelu_goes_into_an_epilogue_whose_matmul_only_equals_pytorchs(measured):
    measured(lambda kind: {"plain": 1, "cpp_gemm": 2, "onednn": 0.9 if kind.startswith("gelu_mlp") else 1})
    assert run_stack() == {"onednn"}


def test_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "/nowhere/g++")
    model, x = Stack(width=128), torch.randn(2, 5, 128)
    expected = model(x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rewriter.RewriteWarning)
        assert_within_policy(rewriter.optimize(model)(x), expected)
    (warning,) = [str(w.message) for w in caught if w.category is rewriter.RewriteWarning]
    assert "C++ compiler (/nowhere/g++)" in warning
    report = rewriter.report(model)
    assert (report.counts, report.backend) == (COUNTS, "eager")
