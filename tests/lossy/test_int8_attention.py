"""Attention in int8 as a knob of `precision="int8"`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import error
from torch import nn
from toys import Stack

import rewriter
from rewriter.platforms.cpu.attention import flash_attention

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


@pytest.mark.filterwarnings("ignore:.*they still run in")  # this one runs on the real clock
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
    assert torch.equal(loaded(X), result) and rewriter.report(loaded).budget == rewriter.report(model).budget


def test_short_calls_say_nothing_of_later_ones():
    (original := Stack(2, Attending, 64)).blocks[0].gain.fill_(12)
    model = optimized(original, max_error=0.002, **NAMED)
    for _ in range(3):
        assert error(model(X[:, :20].clone()), original(X[:, :20])) < 1e-4
    assert all("queries" in x.reason for x in rewriter.report(model).precision)
    assert error(model(X), original(X)) < 0.002


class Broken(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = Attending(width), Attending(width)

    def forward(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()
        return self.second(x)


def test_each_piece_of_a_broken_graph_has_its_own_knobs():
    with pytest.warns(rewriter.RewriteWarning, match="one graph"):
        (model := optimized(Stack(2, Broken, 64), **NAMED))(X)
    found = rewriter.report(model).precision
    assert [x.module for x in found if x.error] == [f"blocks.{i}.attention {n}" for i in range(2) for n in (1, 2)]


def test_a_model_with_other_buffers_is_measured_for_itself():
    original, errors = Stack(2, Attending, 64), []
    for gain in (1, 3):
        original.blocks[0].gain.fill_(gain)
        (model := optimized(original, **NAMED))(X)
        errors.append(rewriter.report(model).precision[0].error)
    assert errors[1] > 2 * errors[0]


def test_a_later_key_does_not_reach_an_earlier_query():
    query, key, value = torch.randn(3, 1, 1, 100, 16)
    before = flash_attention(query, key, value, None, 0.25, True, int8=True)
    key[..., 70:, :] = 1e4
    assert torch.equal(
        flash_attention(query, key, value, None, 0.25, True, int8=True)[..., :70, :], before[..., :70, :]
    )
