"""Attention in int8 as a knob of `precision="int8"`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import error
from torch import nn
from toys import Stack

import rewriter

NAMED = {"kernels": {"quantized_attention": "cpp_flash_int8"}}
X = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(1))


class Attending(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.out, self.gain = nn.Identity(), nn.Buffer(torch.ones(()))

    def forward(self, x):
        heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
        result = F.scaled_dot_product_attention(heads.cos() * self.gain, heads.sin() * self.gain, heads)
        return x + self.out(result.transpose(1, 2).flatten(2))


def optimized(original, **options):
    return rewriter.optimize(copy.deepcopy(original), **{"backend": "eager", "precision": "int8", **options})


def knobs(model):
    return {x.module: (x.dtype, x.kernel) for x in rewriter.report(model).precision}


@pytest.mark.parametrize("backend", ["eager", "auto"])
def test_it_runs_in_int8_at_any_length_and_is_reported(backend):
    model = optimized(original := Stack(2, Attending, 64), strict=True, backend=backend, **NAMED)
    for x in (X, X[:, :41].clone()):
        assert 1e-5 < error(model(x), original(x)) < 0.005
    assert knobs(model) == {f"blocks.{index}.attention 1": ("int8", "cpp_flash_int8") for index in range(2)}
    assert rewriter.report(model).counts["attention"] == 2
    assert rewriter.verify(original, (X,), backend="eager", precision="int8", **NAMED).error < 1e-5


def test_without_a_timing_or_with_fp8_it_stays_exact():
    original = Stack(2, Attending, 64)
    for options in ({}, {"precision": "fp8", **NAMED}, {"kernels": {"attention": "plain", **NAMED["kernels"]}}):
        assert error((model := optimized(original, **options))(X), original(X)) < 1e-5 and not knobs(model)


@pytest.mark.parametrize(("seconds", "dtype"), [(0.1, "int8"), (0.49, "float32")])
def test_it_is_kept_only_where_it_wins(measured, seconds, dtype):
    measured(plain=9, cpp_flash=0.5, cpp_flash_int8=seconds)
    (model := optimized(Stack(2, Attending, 64)))(X)
    assert {(x.dtype, "no clear gain" in x.reason) for x in rewriter.report(model).precision} == {
        (dtype, dtype != "int8")
    }


def test_the_tuner_times_it():
    (model := optimized(original := Stack(2, Attending, 256)))(x := torch.randn(1, 1024, 256))
    report = rewriter.report(model)
    (site, _) = (site for site in report.matches if site.op == "attention")
    assert report.precision or "times the time" in site.declined["cpp_flash_int8"]
    assert error(model(x), original(x)) < 0.005


def test_huge_scores_keep_it_in_high_precision():
    (original := Stack(2, Attending, 64)).blocks[0].gain.fill_(2e7)
    model, x = optimized(original, check=False, **NAMED), X * 0.3 + torch.pi * 2 * (X.flip(1) * 3).round()
    assert error(model(x), original(x)) < 0.005
    first, second = rewriter.report(model).precision
    assert (first.dtype, second.dtype) == ("float32", "int8") and "its own error" in first.reason


def test_the_budget_turns_it_off_and_the_choice_is_saved(tmp_path):
    (original := Stack(3, Attending, 64)).blocks[1].gain.fill_(2.5)
    most = 0.6 * error(optimized(original, **NAMED)(X), original(X))
    result = (model := optimized(original, max_error=most, **NAMED))(X)
    assert error(result, original(X)) < most and knobs(model)["blocks.1.attention 1"][0] == "float32"
    assert "int8" in {dtype for dtype, _ in knobs(model).values()}
    rewriter.save(model, tmp_path / "file")
    loaded = rewriter.load(copy.deepcopy(original), tmp_path / "file", max_compiles=0, strict=True)
    assert torch.equal(loaded(X), result) and rewriter.report(loaded).budget[0].extra_passes == 2
