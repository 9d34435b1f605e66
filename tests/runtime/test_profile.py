"""`profile`: what it accounts for, and that it leaves the model alone. Times come from a stand-in clock."""

import copy
import json
from xml.etree import ElementTree

import pytest
import torch
from helpers import Function
from stand_in_clock import kernel, spend
from toys import COUNTS, Stack
from typer.testing import CliRunner

import rewriter
from rewriter.cli import app

X = torch.linspace(-1, 1, 128).view(8, 16)


@pytest.fixture(autouse=True)
def small_matmuls(monkeypatch):
    monkeypatch.setattr("rewriter.timing.hardware.MATMUL_SIZES", [64])


def test_each_op_has_its_time_before_and_after_and_its_cost(on):
    on(kernel("slow"), slow=1)
    model = Stack()
    for block in (model.final, *(block.norm for block in model.blocks)):
        block.weight.fill_(1)
    result = rewriter.profile(model, (X,), platform="timed", rounds=2)
    rows = {row.op: row for row in result.ops}
    assert list(rows) == ["rms_norm", "gelu_mlp", "other", "linear", "outside"]
    assert (rows["rms_norm"].seconds, rows["rms_norm"].kernels) == (pytest.approx(4, 0.01), ["slow"])
    assert rows["rms_norm"].seconds_before == pytest.approx(4 * 6 * rows["linear"].seconds_before)  # 6 operators each
    assert sum(row.seconds_before for row in result.ops) == pytest.approx(result.seconds["original"])
    assert sum(row.seconds for row in result.ops) == pytest.approx(result.seconds["optimized"])
    assert (rows["gelu_mlp"].flops, rows["linear"].flops) == (3 * 4 * 8 * 16 * 32, 2 * 8 * 16 * 4)
    assert result.seconds == {"original": pytest.approx(1e-3), "optimized": pytest.approx(4, 0.01)}
    assert (result.slower, "Slower than before: rms_norm." in repr(result)) == (["rms_norm"], True)


class Waiting(Stack):
    def forward(self, x):
        return super().forward(spend(x, "between"))


def test_the_code_between_the_blocks_has_a_row_too(on):
    on(between=10)
    result = rewriter.profile(Waiting(), (X,), platform="timed", rounds=1)
    *inside, outside = result.ops
    assert (outside.op, outside.seconds, outside.seconds_before) == ("outside", *[pytest.approx(10, 0.01)] * 2)
    assert sum(row.seconds for row in result.ops) == pytest.approx(result.seconds["optimized"])
    assert sum(row.seconds_before for row in result.ops) == pytest.approx(result.seconds["original"])
    assert inside[0].seconds_before == pytest.approx(4 * 6e-3) and not result.slower  # four norms of six operators


def test_the_members_of_a_fusion_share_its_time(monkeypatch):
    monkeypatch.setattr("rewriter.platforms.cpu.fusions.LEAST_ELEMENTS", 0)
    model = Function(lambda x: rewriter.ops.rope(torch.rms_norm(x, [16]), x, x, True))
    rows = rewriter.profile(model, (X,), backend="eager", rounds=1).ops
    assert {(row.op, *row.kernels, row.seconds > 0) for row in rows} >= {
        (op, "cpp_norm_rope", True) for op in ("rms_norm", "rope")
    }


@pytest.mark.parametrize("is_optimized", [False, True])
def test_the_model_and_its_inputs_stay_as_they_were(is_optimized):
    model = torch.nn.Sequential(Function(lambda x: x.mul_(2)), torch.nn.BatchNorm1d(16), torch.nn.Dropout(), Stack())
    rewriter.optimize(model, backend="eager") if is_optimized else None
    x, state, random = X.clone(), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    attributes = [(set(vars(module)), len(module._forward_hooks)) for module in model.modules()]
    rewriter.profile(model, (x,), backend="aot_eager", rounds=1)
    torch.testing.assert_close((x, model.state_dict(), torch.get_rng_state()), (X, state, random), rtol=0, atol=0)
    assert [(set(vars(module)), len(module._forward_hooks)) for module in model.modules()] == attributes
    model(x)
    assert not is_optimized or rewriter.report(model).counts == COUNTS


def test_the_command(tmp_path, monkeypatch):
    peers, real = [], torch.compile

    def compile_quickly(function, **options):
        return real(function, **options) if options else peers.append(function) or real(function, backend="eager")

    monkeypatch.setattr(torch, "compile", compile_quickly)
    (file := tmp_path / "model.py").write_text(
        "import torch, toys\nmodel, example_inputs = toys.Stack(), (torch.ones(2, 16),)"
    )
    command = ["profile", str(file), "--backend", "eager", "--rounds", "2", "--against", "compile"]
    data = json.loads(CliRunner().invoke(app, [*command, "--json", "-o", str(tmp_path / "chart.svg")]).stdout)
    assert (data["version"], list(data["seconds"]), len(peers)) == (1, ["original", "optimized", "compile"], 1)
    assert {row["op"] for row in data["ops"][:-1] if row["seconds"] > 0 < row["seconds_before"]} == {
        *COUNTS,
        "linear",
        "other",
    }
    assert len(ElementTree.parse(tmp_path / "chart.svg").findall(".//*[@class='op']")) == 5
    assert "times as fast as torch.compile" in CliRunner().invoke(app, command).stdout
    assert CliRunner().invoke(app, [*command, "-o", str(file)]).exit_code == 2


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Stack().to("meta"), {}, "real weights"),
        (Stack(), {"against": "jax"}, "compile"),
        (Stack(), {"rounds": 0}, "1 or more"),
    ],
)
def test_bad_input(model, options, message):
    with pytest.raises((rewriter.RewriteError, ValueError), match=message):
        rewriter.profile(model, (X,), **options)


def test_torchs_profiler_shows_regions_by_name():
    model = rewriter.optimize(Stack(), backend="eager", strict=True)
    model(X)
    with torch.profiler.profile() as recorded:
        model(X)
    assert {f"rewriter: {name}" for name in ("blocks.0", "blocks.2", "final")} <= {e.name for e in recorded.events()}
