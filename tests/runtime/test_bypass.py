"""Never slower: what has nothing to gain is not compiled, and small calls that lose go straight to their own code."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, Spy
from stand_in_clock import clock, spend
from torch import nn
from torch.testing import assert_close
from toys import COUNTS, Stack

import rewriter
from rewriter.runtime import bypass

X = torch.linspace(-1, 1, 32).view(2, 16)
CALLS = bypass.RACE_FROM + 20


@pytest.fixture
def timed(on, monkeypatch):
    """A model whose compiled graphs take this many seconds, where its own code takes none."""

    def make(seconds, **options):
        def backend(graph, example_inputs):
            return lambda *inputs: [spend(x, "compiled") for x in graph(*inputs)]

        on(backend=backend, compiled=seconds)
        monkeypatch.setattr(bypass, "time", SimpleNamespace(perf_counter=lambda: clock.now))
        return rewriter.optimize(copy.deepcopy(original := Stack()), "timed", strict=True, **options), original

    return make


def compiled_calls(model, x):
    clock.calls.clear()
    model(x)
    return len(clock.calls)


def test_small_calls_that_lose_run_as_written_and_others_do_not(timed):
    model, original = timed(1)
    model(X)
    assert rewriter.report(model).counts == COUNTS
    for _ in range(CALLS):
        assert_close(model(X), original(X))
    report = rewriter.report(model)
    assert report.as_written == [f"blocks.{index}" for index in range(3)]
    assert {note.kind for note in report.fallbacks} == {"no gain"}
    assert (compiled_calls(model, X), compiled_calls(model, X.repeat(9, 1))) == (1, 4)  # the final norm is no block
    assert rewriter.report(model).counts == COUNTS
    model.blocks[0].mlp[0].weight.mul_(2), original.blocks[0].mlp[0].weight.mul_(2)
    assert_close(model(X), original(X))


@pytest.mark.parametrize(("seconds", "options"), [(0, {}), (1, {"kernels": {"rms_norm": "plain"}})])
def test_what_wins_or_was_chosen_stays(timed, seconds, options):
    model, _ = timed(seconds, **options)
    for _ in range(CALLS):
        model(X)
    assert compiled_calls(model, X) == 4 and not rewriter.report(model).fallbacks


def test_each_call_of_the_race_runs_once(timed):
    model, _ = timed(1)
    model.blocks[0].register_buffer("calls", torch.zeros(()))
    model.blocks[0].norm.register_forward_hook(lambda *_: model.blocks[0].calls.add_(1) * 0 + _[2])
    for _ in range(CALLS):
        model(X)
    assert model.blocks[0].calls == CALLS
    calls = rewriter.report(model).calls
    assert calls.optimized + calls.as_written == 4 * CALLS and [x.kind for x in calls.causes] == ["no gain"]


class Convolving(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.convolution, self.steps = nn.Conv2d(128, 128, 5), steps

    def forward(self, x):
        x = F.silu(self.convolution(x))
        for _ in range(self.steps):
            x = x.sin()
        return x


@pytest.mark.parametrize(("steps", "is_compiled"), [(0, False), (5, True)])
def test_a_block_with_nothing_to_gain_is_not_compiled(on, steps, is_compiled):
    on(backend=(spy := Spy()))
    original, x = Convolving(steps), torch.randn(1, 128, 8, 8)
    model = rewriter.optimize(copy.deepcopy(original), "timed", strict=True)
    for _ in range(2):
        assert_close(model(x), original(x))
    assert len(spy.graphs) == is_compiled
    assert [note.kind for note in rewriter.report(model).fallbacks] == ([] if is_compiled else ["no gain"])


def test_a_region_with_no_match_stops_paying_for_the_search():
    (model := Stack()).head = Function(lambda x: x + torch.compiler.is_compiling())
    expected = model(X)
    rewriter.optimize(model, backend="eager")
    assert [bool((model(X) - expected).mean() > 0.5) for _ in range(12)][::11] == [True, False]
    assert not rewriter.report(model).as_written


def test_any_argument_makes_another_kind_of_call():
    calls = [((X, X), {}), ((X, X[:1]), {}), ((X, X), {"flag": True}), ((X, X), {"flag": False}), ((X, [X, X]), {})]
    assert len({bypass.kind_of(*call) for call in calls}) == len(calls)
    assert bypass.kind_of((X + 1, X), {}) == bypass.kind_of(*calls[0])
