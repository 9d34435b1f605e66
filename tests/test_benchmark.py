"""`rewriter benchmark`, on a narrow model. It asserts nothing about speed."""

import json

import pytest
from typer.testing import CliRunner

from rewriter.benchmark import comparison
from rewriter.cli import app
from rewriter.platforms.cpu import CPU

TINY = ["benchmark", "--platform", "cpu", "--backend", "eager", "--heads", "1", "--tokens", "36", "--blocks", "2"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*they still run in int8")
def test_it_compares_four_ways_and_writes_them_down(tmp_path, monkeypatch):
    monkeypatch.setattr(CPU, "stock_compiler", lambda self: "eager")
    monkeypatch.setattr(comparison, "matmul_rate", lambda *_: 1e9)
    done = CliRunner().invoke(
        app, [*TINY, "--dtype", "fp32", "--rounds", "2", "-o", str(file := tmp_path / "a b.json")]
    )
    assert done.exit_code == 0, done.output
    figures = json.loads(file.read_text())
    variants = figures["variants"]
    assert figures["version"] == 1 and list(variants) == ["rewriter", "int8", "eager", "compile"]
    assert variants["eager"]["error"] == 0 and variants["rewriter"]["error"] < 1e-5 < variants["int8"]["error"] < 0.02
    assert len(variants["rewriter"]["times"]) == 2 and variants["rewriter"]["report"]["counts"]["attention"] == 2
    assert all(word in done.stdout for word in ("Times as fast", "Kernels of int8", "gelu_mlp", "diffusers"))


@pytest.mark.parametrize(
    ("more", "message"),
    [(["--dtype", "int4"], "bf16"), (["--platform", "mps"], "no device"), (["-o", "a.txt"], "json")],
)
def test_a_mistake_is_refused_at_once(more, message):
    done = CliRunner().invoke(app, [*TINY, *more])
    assert done.exit_code == 2 and message in done.output
