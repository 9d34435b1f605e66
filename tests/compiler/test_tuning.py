"""Choosing by measurement, on a stand-in clock: time passes only where a test's operator says so."""

import warnings
from collections import Counter
from functools import reduce

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, Spy
from stand_in_clock import clock, kernel, spend
from torch.testing import assert_close

import rewriter
from rewriter import ops
from rewriter.api import preview
from rewriter.cache.artifacts import stop_sharing
from rewriter.compiler import trials
from rewriter.extend import Backend, Kernel
from rewriter.ir.kernel import TimedKernel
from rewriter.ops import fused
from rewriter.options import Options
from rewriter.platforms import registry
from rewriter.platforms.cpu import CPU
from rewriter.timing import stepping

LARGE, SMALL = torch.linspace(-1, 2, 1 << 17).view(512, 256), torch.linspace(-1, 2, 512).view(2, 256)


def norm(x):
    return F.rms_norm(x, [x.size(-1)], eps=1e-6)


def run(*inputs, function=norm, **options):
    model = rewriter.optimize(Function(function), "timed", **{"backend": "eager", **options})
    for x in inputs:
        assert_close(model(x.clone()), function(x.clone()))
    return rewriter.report(model)


@pytest.mark.parametrize(
    ("first", "second", "winner"), [(0, 0.002, "first"), (0.002, 0, "second"), (0.1, 0.1, "plain")]
)
def test_the_fastest_runs_and_the_others_say_how_they_measured(on, first, second, winner):
    on(kernel("first"), kernel("second"), first=first, second=second)
    (site,) = run(LARGE).matches
    assert site.kernel == winner
    assert all("times the time of" in reason for reason in site.declined.values())
    assert len(site.declined) == ["first", "second", "plain"].index(winner)


def test_a_kernel_is_timed_on_the_sites_real_operand_and_the_plan_has_its_time(on):
    on(kernel("only"), only=0.05)
    x = LARGE.T
    (graph,) = preview(Function(lambda x: norm(x + 1)), (x,), None, Options("timed", preview=True)).parts[0].graphs
    assert set(clock.calls) == {("only", x.shape, x.stride(), float((x + 1).sum()))}
    assert graph.matches[0].seconds == {"plain": pytest.approx(0.006, 0.5), "only": pytest.approx(0.053, 0.1)}


def test_a_slow_first_call_does_not_count(on):
    on(kernel("only"), only=lambda x: 0.9 * (len(clock.calls) == 1))
    assert run(LARGE).matches[0].kernel == "only"


def test_the_budget_holds(on):
    on(kernel("first"), kernel("second"), kernel("hopeless"), first=0, second=0, hopeless=30)
    clock.seconds["rest"] = 1
    rewriter.find_matches(Function(lambda x: norm(spend(x, "rest"))), (LARGE,), platform="timed")
    calls = Counter(name for name, *_ in clock.calls)
    assert calls["hopeless"] == 1 and min(calls["first"], calls["second"]) >= 2
    assert calls["rest"] <= trials.BUDGET_IN_CALLS + 1  # and the preview's own call


def test_the_times_are_cached_under_the_version_and_the_shapes(on, monkeypatch):
    def timed_calls(x):
        clock.calls.clear()
        rewriter.find_matches(Function(norm), (x,), platform="timed")
        return len(clock.calls)

    on(kernel("only"), only=0)
    assert [bool(timed_calls(x)) for x in (LARGE, LARGE, LARGE.view(256, 512))] == [True, False, True]
    monkeypatch.setattr(rewriter, "__version__", "99")
    assert timed_calls(LARGE)


def test_graphs_that_differ_only_in_a_size_have_their_own_times(on, monkeypatch):
    on(kernel("only", TimedKernel), only=0)
    for part in (lambda x: x[: len(x) - 7], lambda x: x[: len(x) - 9]):
        assert run(LARGE, function=lambda x, part=part: norm(part(x))).matches[0].kernel == "only"


@pytest.mark.parametrize(
    ("paces", "slowdowns"),
    [([1, 1.4, 1.4], [1, 1, 1.4]), ([1, 1.4, 1], [1, 1, 1]), ([1, 9, 9], [1, 1, 1]), ([9, 1, 1], [1, 1, 1])],
    ids=["a slower spell", "one disturbed reading", "stalls", "a stall at first"],
)
def test_a_drifting_cpu_is_allowed_for_and_noise_takes_no_time_off(on, monkeypatch, paces, slowdowns):
    readings, factors, seconds = iter(paces), iter(slowdowns), {}
    on(steady=lambda x: 10 * next(factors))
    monkeypatch.setattr(stepping, "pace", lambda: next(readings))
    graph = torch.fx.symbolic_trace(lambda x: [torch.ops.test_tuning.spend.default(x, "steady") for _ in paces])
    stepping.step_through(graph, SMALL.device, [], seconds, SMALL)
    assert list(seconds.values()) == pytest.approx([10] * 3, 0.01)


def test_shards_of_one_tensor_share_their_times_as_ranks_do(on, monkeypatch):
    on(kernel("only"), only=9)
    was_timed = []
    for shard in torch.cat([LARGE, LARGE]).chunk(2):
        clock.calls.clear()
        rewriter.optimize(Function(norm), "timed", backend="eager")(shard)
        was_timed.append(bool(clock.calls))
    assert was_timed == [True, False]


@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_a_wrong_kernel_is_out_even_with_the_check_off_until_it_is_mended(on, factor):
    on(kernel("first", factor=factor), kernel("second"), first=0, second=0.001)
    (site,) = run(LARGE, check=False).matches
    assert (site.kernel, "accuracy policy" in site.declined["first"]) == ("second", True)
    on(kernel("first"), kernel("second"), first=0, second=0.001)
    assert run(LARGE, check=False).matches[0].kernel == "first"


def test_a_wrong_kernel_does_not_take_a_right_one_with_it(on):
    on(kernel("right"), Kernel("wrong", ops.swiglu, lambda gate, up, activation: gate), right=0)
    report = run(LARGE, function=lambda x: F.silu(norm(x)) * x, check=False)
    assert {site.op: site.kernel for site in report.matches} == {"rms_norm": "right", "swiglu": "plain"}


@pytest.mark.parametrize(("kind", "winner"), [(Kernel, "slow"), (TimedKernel, "plain")])
def test_a_small_site_does_not_depend_on_timing(on, kind, winner):
    on(kernel("slow", kind), slow=9)
    assert run(SMALL, backend="auto").matches[0].kernel == winner


def test_the_users_choice_is_not_timed(on):
    on(kernel("fast"), kernel("slow"), fast=0, slow=9)
    assert run(LARGE, backend="auto", kernels={"rms_norm": "slow"}).matches[0].kernel == "slow"
    assert [name for name, *_ in clock.calls] == ["slow"]


def test_the_meta_device_is_not_timed_and_the_report_says_so(on):
    on(kernel("only", TimedKernel), only=0)
    (site,) = rewriter.find_matches(Function(norm), (LARGE.to("meta"),), platform="timed").matches
    assert "meta device cannot be timed" in site.declined["only"]


def test_timing_leaves_inputs_and_random_numbers_alone(on):
    def function(x):
        return norm(x.add_(torch.rand_like(x)))

    def after(model):
        torch.manual_seed(1)
        return model(x := LARGE.clone()), x, torch.rand(2)

    on(kernel("only"), only=0)
    assert_close(after(rewriter.optimize(Function(function), "timed", backend="eager")), after(function))
    assert len(clock.calls) > 1  # it was timed before the real call


def test_a_graph_with_a_collective_is_timed_without_calling_it(on, tmp_path):
    from torch.distributed import _functional_collectives as collectives

    on(Kernel("slow", ops.rms_norm, lambda x, weight, eps: norm(reduce(torch.maximum, [x] * 40))))
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        world = torch.distributed.group.WORLD
        model = Function(lambda x: norm(collectives.all_reduce(x, "sum", world) * 2))
        assert_close(rewriter.optimize(model, "timed", backend="eager")(LARGE), norm(LARGE * 2))
        assert (rewriter.report(model).matches[0].kernel, world._get_sequence_number_for_group()) == ("plain", 1)
    finally:
        torch.distributed.destroy_process_group()


def test_a_kernel_that_may_hold_a_collective_runs_once_and_untimed(on, tmp_path):
    on(kernel("ring"), ring=9)
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert (run(LARGE, backend="auto").matches[0].kernel, len(clock.calls)) == ("ring", 1)
    finally:
        torch.distributed.destroy_process_group()


def test_the_users_choice_does_not_run_while_others_are_timed(on):
    off = Kernel("off", ops.swiglu, lambda gate, up, activation: spend(gate, "off"), approximation="another function")
    on(kernel("only", TimedKernel), only=0, off=0)
    model = rewriter.optimize(Function(lambda x: F.silu(norm(x)) * x), "timed", kernels={"swiglu": off}, check=False)
    model(LARGE)
    assert {site.kernel for site in rewriter.report(model).matches} == {"only", "off"}
    assert [name for name, *_ in clock.calls].count("off") == 1


@pytest.mark.parametrize("in_a_branch", [False, True])
def test_with_the_check_off_a_custom_operator_runs_once(on, in_a_branch):
    def function(x):
        return norm(torch.cond(x.sum() > 0, own, torch.neg, (x,)) if in_a_branch else own(x))

    def own(x):
        return spend(x, "own")

    on(kernel("only"), only=0, own=0)
    rewriter.optimize(Function(function), "timed", check=False)(LARGE)
    assert [name for name, *_ in clock.calls].count("own") == 1


@pytest.mark.parametrize("rest", [lambda y, x: y[x[:, 0] > 0], lambda y, x: y * (x > 0).sum().item()])
def test_a_size_that_depends_on_the_data_does_not_stop_the_timing(on, rest):
    on(kernel("only", TimedKernel), only=0)
    assert run(LARGE, function=lambda x: rest(norm(x), x)).matches[0].kernel == "only"


def test_a_timed_kernel_that_declines_keeps_its_reason(on):
    on(TimedKernel("narrow", ops.rms_norm, lambda x, weight, eps: x.half()))
    assert "gives float16" in run(LARGE).matches[0].declined["narrow"]


@pytest.mark.parametrize(("seconds", "kernel_then", "compiles"), [(0, "only", 2), (9, "plain", 1)])
def test_a_warm_up_at_a_tiny_size_does_not_fix_the_choice(on, monkeypatch, seconds, kernel_then, compiles):
    on(kernel("only", TimedKernel), backend=(spy := Spy()), only=seconds)
    table = torch.zeros(4096, 256)  # it is no argument, so it does not hide the growth
    report = run(SMALL, LARGE, SMALL, LARGE * 2, function=lambda x: norm(x) + table[: len(x)], backend="auto")
    assert ([site.kernel for site in report.matches], len(spy.graphs)) == ([kernel_then], compiles)


@pytest.mark.filterwarnings("ignore:rewriter.*one graph")
@pytest.mark.parametrize("breaks", [False, True])
def test_small_and_large_calls_by_turns_settle(on, monkeypatch, breaks):
    def function(x, flag):
        y = norm(x)
        if breaks:
            torch._dynamo.graph_break()
        return y * 2 if flag else y + 1

    on(kernel("only", TimedKernel), backend=(spy := Spy()), only=0)
    model, compiles = rewriter.optimize(Function(function), "timed"), []
    for _ in range(4):
        for x, flag in [(SMALL, True), (LARGE, True), (SMALL, False), (LARGE, False)]:
            assert_close(model(x, flag), function(x, flag))
        compiles.append(len(spy.graphs))
    assert compiles[1] == compiles[3] and rewriter.report(model).matches[0].kernel == "only"


def test_a_first_call_that_has_outgrown_the_cached_graph_gets_its_own(on):
    on(kernel("only", TimedKernel), only=0)
    run(SMALL)
    stop_sharing()
    assert run(LARGE, strict=True).matches[0].kernel == "only"


def slow_backend(graph, example_inputs):
    return lambda *inputs: [spend(x, "backend") for x in graph(*inputs)]


@pytest.mark.parametrize(
    ("x", "seconds", "options", "gives_way"),
    [
        (LARGE, 0.1, {}, True),
        (LARGE, 0.1, {"strict": True, "check": False}, True),
        (LARGE, 0.00005, {}, False),
        (LARGE, lambda x: 0.1 * (len(clock.calls) != 4), {}, False),  # noise
        (SMALL, 0.1, {}, False),
        (LARGE, 0.1, {"backend": slow_backend}, False),
        (LARGE, 0.1, {"kernels": {"rms_norm": "plain"}}, False),
    ],
)
def test_a_region_that_clearly_loses_gives_way_to_the_original(on, x, seconds, options, gives_way):
    on(backend=slow_backend)
    clock.seconds["backend"] = seconds
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rewriter.RewriteWarning)
        report = run(x, x, **{"backend": "auto", **options})
    assert [note.kind for note in report.fallbacks] == ["slower"] * gives_way
    assert ["ms a call" in str(w.message) for w in caught if w.category is rewriter.RewriteWarning] == [
        True
    ] * gives_way
    assert (report.counts, report.as_written) == (({}, [""]) if gives_way else ({"rms_norm": 1}, []))


def test_a_region_that_lost_gets_a_new_chance_at_a_larger_size(on, monkeypatch):
    on(backend=slow_backend)
    clock.seconds["backend"] = lambda x: 0.1 * (len(x) == len(LARGE))
    with pytest.warns(rewriter.RewriteWarning, match="ms a call"):
        report = run(LARGE, LARGE.repeat(4, 1), backend="auto")
    assert (report.counts, report.as_written) == ({"rms_norm": 1}, [])


@pytest.mark.parametrize(("compiled_seconds", "is_fused"), [(0.1, True), (0, False)])
def test_a_fusion_has_to_beat_its_plain_form_under_the_backend(on, monkeypatch, compiled_seconds, is_fused):
    def compile_alone(graph, example_inputs):
        assert graph(*example_inputs)[0].shape == LARGE.shape
        return lambda x, *_: spend(x, "compiled")

    on(compiled=compiled_seconds, group=0.002)
    monkeypatch.setattr("rewriter.compiler.tuner.INDUCTOR", Backend("inductor", compile_alone))
    monkeypatch.setattr(CPU, "kernels", lambda *_: [Kernel("group", fused.norm_rope, fast_group)])
    model = Function(lambda x, cos: ops.rope(norm(x), cos, cos, True))
    report = rewriter.find_matches(model, (LARGE, LARGE[0]), backend="inductor")
    assert len(report.fusions) == is_fused
    assert is_fused or all("times the time of the plain form" in site.declined["group"] for site in report.matches)


@torch.library.custom_op("test_tuning::group", mutates_args=())
def group(x: torch.Tensor, cos: torch.Tensor) -> torch.Tensor:
    return ops.rope(norm(spend(x, "group")), cos, cos, True)


group.register_fake(lambda x, cos: torch.empty_like(x))


def fast_group(streams, cosines, **_):
    return group(streams[0], cosines[0])


def test_a_plain_form_that_begins_with_a_cast_can_be_compiled_alone(on, monkeypatch):
    on(kernel("only", TimedKernel), only=0)
    registry.find_platform("timed").device_type, compiled = "cpu", []
    monkeypatch.setattr(
        "rewriter.platforms.backends.inductor", lambda graph, *_, **__: compiled.append(1) or graph.forward
    )
    report = rewriter.find_matches(Function(norm), (LARGE.bfloat16(),), platform="timed", backend="inductor")
    assert compiled and report.fallbacks == [] and report.matches[0].seconds


def test_a_failure_to_time_is_a_warning(on, monkeypatch):
    on(kernel("only", TimedKernel), only=0)
    monkeypatch.setattr(trials.Trials, "run", lambda self: 1 / 0)
    with pytest.warns(rewriter.RewriteWarning, match="timing this graph failed"):
        assert [note.kind for note in run(LARGE, strict=True).fallbacks] == ["tuning"]
