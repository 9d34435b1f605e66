"""`passes=`: where a user's pass runs, what the report says of it, and that no mistake in it gives a wrong result."""

import copy

import own_pass
import pytest
import torch
from helpers import Function, Spy, rewrite
from torch.testing import assert_close
from toys import Stack

import rewriter
from rewriter.api import list_passes
from rewriter.cache.artifacts import stop_sharing
from rewriter.extend import Effect, Op, Pass, Stage, aten

X = torch.linspace(-1, 1, 32).view(2, 16)


def calls(unit, target):
    return unit.graph.find_nodes(op="call_function", target=target)


def sine_to(target, stage=Stage.NORMALIZE):
    def run(unit):
        for node in calls(unit, aten.sin.default):
            node.target = target

    return Pass("mine", stage, run)


def test_the_example_runs_and_the_report_gives_its_effect():
    report = rewrite(lambda x: x**3 + x**4, X, passes=own_pass.passes, backend=(spy := Spy()))
    assert [node.args[1] for node in spy.nodes if node.target == aten.pow.Tensor_Scalar] == [4]
    (own,) = [run for run in report.passes if run.is_own]
    assert (own.stage, own.name, own.added, own.removed, own.seconds > 0) == ("fuse", "expand_cubes", 2, 1, True)
    assert "expand_cubes" in report.to_text(verbose=True)


def test_what_is_listed_is_what_runs():
    passes = [Pass(stage.name, stage, lambda unit: None) for stage in reversed(Stage)]
    options = {"passes": passes, "disable": ["rope", "FUSE"], "precision": "int8"}
    platform, listed = list_passes(**options)
    ran = rewriter.find_matches(Stack(), (X,), **options).passes
    assert [(run.stage, run.name) for run in ran] == [(step.stage.name.lower(), step.name) for step in listed]
    names = [step.name for step in listed]
    assert platform == "cpu" and not {"rope", "FUSE"} & set(names)
    order = ["drop_no_ops", "NORMALIZE", "rms_norm", "RECOGNIZE", "int8", "kernels", "LOWER"]
    assert [name for name in names if name in order] == order
    assert all(step.summary for step in listed if not step.is_own)


def test_a_pass_may_use_the_methods_of_torch_fx_alone():
    def run(unit):
        for node in calls(unit, aten.neg.default):
            with unit.graph.inserting_before(node):
                node.replace_all_uses_with(unit.graph.call_function(aten.mul.Tensor, (node.args[0], -1)))
            unit.graph.erase_node(node)

    report = rewrite(lambda x: torch.rms_norm(-x, [16]), X, passes=[Pass("mine", Stage.NORMALIZE, run)])
    assert report.counts == {"rms_norm": 1}


def test_a_pass_reaches_a_region_that_holds_no_match():
    (model := Stack()).head = own_pass.Cubic(16, 4)
    rewriter.optimize(model, backend=(spy := Spy()), passes=own_pass.passes)(X)
    assert "head" not in [note.module for note in rewriter.report(model).untouched]
    assert len(spy.graphs) == 3


@pytest.mark.parametrize("stage", Stage)
def test_a_wrong_pass_is_left_out(stage):
    with pytest.warns(rewriter.RewriteWarning, match="the pass mine is left out"):
        report = rewrite(torch.sin, X, passes=[sine_to(aten.cos.default, stage)], strict=False, check=True)
    assert [note.kind for note in report.fallbacks] == ["pass"]


@pytest.mark.parametrize("stage", [Stage.FUSE, Stage.LOWER])
def test_a_pass_that_writes_to_an_input_is_left_out(stage):
    with pytest.warns(rewriter.RewriteWarning, match="the pass mine is left out"):
        rewrite(torch.sin, X, passes=[sine_to(aten.sin_.default, stage)], strict=False, check=True)


@pytest.mark.parametrize("target", [torch.Tensor.sin_, aten.sin_])
def test_a_call_whose_writes_are_unknown_is_refused(target):
    with pytest.warns(rewriter.RewriteWarning, match="must call one overload"):
        rewrite(torch.sin, X, passes=[sine_to(target)], strict=False, check=True)


def test_a_pass_may_add_a_constant():
    def run(unit):
        unit.module.register_buffer("three", torch.tensor(3.0))
        for node in calls(unit, aten.pow.Tensor_Scalar):
            with unit.graph.inserting_before(node):
                node.target, node.args = aten.pow.Tensor_Tensor, (node.args[0], unit.graph.get_attr("three"))

    rewrite(lambda x: x**3, X, passes=[Pass("mine", Stage.FUSE, run)], backend=(spy := Spy()))
    assert aten.pow.Tensor_Tensor in [node.target for node in spy.nodes]


def test_a_pass_that_raises_is_named():
    with pytest.warns(rewriter.RewriteWarning, match="the pass mine failed: ZeroDivisionError"):
        rewrite(torch.sin, X, passes=[Pass("mine", Stage.FUSE, lambda unit: 1 / 0)], strict=False)


@pytest.mark.parametrize("stage", [Stage.NORMALIZE, Stage.LOWER])
def test_an_edited_pass_never_gets_the_cached_graph(stage):
    origins = []
    for target in (aten.cos.default, aten.tan.default, aten.cos.default):
        stop_sharing()
        model = rewriter.optimize(Function(torch.sin), backend="eager", check=False, passes=[sine_to(target, stage)])
        assert_close(model(X), target(X))
        origins += [x.origin for x in rewriter.report(model).compiles]
    assert origins == ["compiled", "compiled", "cache"]


def test_passes_go_into_copies_and_files(tmp_path):
    model = rewriter.optimize(copy.deepcopy(own_pass.model), backend="eager", passes=own_pass.passes)
    expected = model(*own_pass.example_inputs)
    rewriter.save(model, tmp_path / "file")
    loaded = rewriter.load(copy.deepcopy(own_pass.model), tmp_path / "file", max_compiles=0, strict=True)
    for other in (loaded, copy.deepcopy(model)):
        assert torch.equal(other(*own_pass.example_inputs), expected)
        assert [run.added for run in rewriter.report(other).passes if run.is_own] == [2]
    with pytest.raises(rewriter.RewriteError, match="the option passes"):
        rewriter.load(copy.deepcopy(own_pass.model), tmp_path / "file", passes=[])


@pytest.mark.parametrize(
    ("passes", "error"),
    [
        ([own_pass.expand_cubes], TypeError),
        ([Pass("mine", "fuse", own_pass.expand_cubes)], TypeError),
        ([Pass("mine", Stage.FUSE, None)], TypeError),
        (own_pass.passes * 2, ValueError),
        ([Pass("rms_norm", Stage.FUSE, own_pass.expand_cubes)], ValueError),
        ([Pass("kernels", Stage.FUSE, own_pass.expand_cubes)], ValueError),
    ],
)
def test_bad_passes_are_refused(passes, error):
    with pytest.raises(error, match="pass"):
        rewriter.optimize(Stack(), passes=passes)


COUNTED = []


@torch.library.custom_op("test_own_passes::count", mutates_args=())
def count(x: torch.Tensor) -> torch.Tensor:
    COUNTED.append(1)
    return x.sin()


count.register_fake(torch.empty_like)


@Op
def counted_sine(x: torch.Tensor) -> torch.Tensor:
    return count(x)


counted_sine.register_effects(Effect.ONCE)


def test_an_op_that_must_run_once_is_neither_timed_nor_checked():
    x = torch.linspace(-1, 1, 1 << 18).view(512, 512)
    COUNTED.clear()
    options = {"passes": [sine_to(counted_sine.target, Stage.FUSE)], "backend": "auto", "check": True}
    report = rewrite(lambda x: torch.nn.functional.linear(x.sin(), x), x, **options)
    assert len(COUNTED) == 1 and "must run only once" in report.unchecked[0].reason


def test_declaring_an_effect_takes_effect_with_a_warm_cache():
    def sine(x: torch.Tensor) -> torch.Tensor:
        return x.sin()

    op, unchecked = Op(sine), []
    for effects in (Effect.NONE, Effect.ONCE):
        stop_sharing(), op.register_effects(effects)
        unchecked.append(len(rewrite(op.target, X, check=True).unchecked))
    assert unchecked == [0, 1]
