import pytest
import torch

from rewriter import RewriteError
from rewriter.ir.edit import replace, trace
from rewriter.ir.passes import Pass, Stage, run_passes
from rewriter.ir.refusal import Refusal
from rewriter.ir.unit import Unit
from rewriter.plan.graph import Plan


@pytest.fixture
def unit():
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(3, 4)
    return Unit(trace(lambda x: x.sin().cos(), [x]), Plan(), {}, "nowhere:0")


def test_passes_run_by_stage_and_then_in_order(unit):
    stages = {"d": Stage.LOWER, "b": Stage.RECOGNIZE, "a": Stage.NORMALIZE, "c": Stage.RECOGNIZE}
    run_passes(unit, [Pass(name, stage, lambda unit: None) for name, stage in stages.items()])
    assert [event.name for event in unit.plan.passes] == ["a", "b", "c", "d"]


def test_a_pass_that_breaks_the_graph_is_named(unit):
    def use_before_definition(unit):
        _, sin, cos, _ = unit.graph.nodes
        cos.append(sin)

    with pytest.raises(RewriteError, match="the pass careless failed"):
        run_passes(unit, [Pass("careless", Stage.NORMALIZE, use_before_definition)])


@pytest.mark.parametrize(("new", "reason"), [(torch.Tensor.half, "float16, not float32"), (torch.t, "another shape")])
def test_a_replacement_must_keep_dtype_and_shape(unit, new, reason):
    x, sin, *_ = before = list(unit.graph.nodes)
    with pytest.raises(Refusal, match=reason):
        replace(sin, new, x)
    assert list(unit.graph.nodes) == before
