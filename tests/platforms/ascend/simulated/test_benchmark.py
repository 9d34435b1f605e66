"""`rewriter benchmark` finds the device, and counts instead of timing."""

import json

import pytest
from simulator import CHIP
from typer.testing import CliRunner

from rewriter.cli import app


@pytest.mark.skipif(CHIP != "a2", reason="one chip shows it")
@pytest.mark.slow
def test_it_prints_counts_and_no_times(tmp_path):
    done = CliRunner().invoke(app, ["benchmark", "--heads", "2", "--tokens", "36", "-o", str(tmp_path / "out.json")])
    assert done.exit_code == 0, done.output
    variants = json.loads((tmp_path / "out.json").read_text())["variants"]
    assert not any("times" in x for x in variants.values()) and " ms" not in done.stdout
    assert variants["rewriter"]["launches"] < min(variants[name]["launches"] for name in ("eager", "compile"))
    assert "npu_quant_matmul" in done.stdout and "mindiesd" in done.stdout
