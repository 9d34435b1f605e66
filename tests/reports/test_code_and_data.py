import json
import pickle
import subprocess
import sys

import pytest
import torch
from helpers import Function, assert_within_policy
from toys import COUNTS, Block, Stack

import rewriter


def test_the_code_runs_and_is_the_same_each_time(tmp_path):
    model, x = Block(), torch.randn(2, 16)
    for name in ("first.py", "second.py"):
        rewriter.export(model, tmp_path / name, (x,))
    code = (tmp_path / "first.py").read_text()
    assert code == (tmp_path / "second.py").read_text()
    assert all(part in code for part in ("ops.gelu_mlp(", "# toys.py:", "float32[2, 16]"))
    scope = {}
    exec(code, scope)
    weights = {name.replace(".", "_"): weight for name, weight in model.named_parameters()}
    assert_within_policy(scope["model"](x=x, **weights), model(x))


@pytest.mark.parametrize(("stage", "fused"), [("captured", False), ("fused", True), ("lowered", False)])
def test_stages(tmp_path, stage, fused):
    rewriter.export(Block(), tmp_path / "graph.py", (torch.randn(2, 16),), stage=stage)
    assert ("ops.rms_norm(" in (tmp_path / "graph.py").read_text()) == fused


def test_lowered_code_runs_in_a_new_process(tmp_path):
    inputs, kernels = (torch.randn(2, 16),), {"gelu_mlp": "onednn"}
    rewriter.export(Block().mlp, tmp_path / "graph.py", inputs, stage="lowered", kernels=kernels)
    assert "cpu_linear" in (tmp_path / "graph.py").read_text()
    subprocess.run(
        [sys.executable, "-c", "import graph; graph.torch.ops.rewriter.cpu_linear"], cwd=tmp_path, check=True
    )


def test_names_stay_text_in_the_code(tmp_path):
    model = torch.nn.Sequential()
    model.add_module("x\nraise SystemExit", Block())
    rewriter.export(model, tmp_path / "graph.py", (torch.randn(2, 16),))
    scope = {}
    exec((tmp_path / "graph.py").read_text(), scope)
    assert callable(scope["model"])


def test_the_data_holds_each_graph_once(tmp_path):
    rewriter.export(Stack(), tmp_path / "graph.json", (torch.randn(2, 16),))
    document = json.loads((tmp_path / "graph.json").read_text())
    assert document["counts"] == COUNTS
    assert [graph["regions"] for graph in document["graphs"]] == [["blocks.0", "blocks.1", "blocks.2"], ["final"]]
    final = document["graphs"][1]
    labels = {node["name"]: node["label"] for node in final["before"]}
    assert [labels[name] for name in final["matches"][0]["before"]] == ["pow", "mean", "add", "rsqrt", "mul", "mul"]


def test_a_failure_keeps_the_old_file(tmp_path):
    (tmp_path / "graph.json").write_text("old")
    with pytest.raises(RuntimeError):
        rewriter.export(Function(lambda x: x @ x), tmp_path / "graph.json", (torch.randn(2, 3),))
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("graph.json", "old")]


def test_the_dicts_hold_only_plain_data():
    model, args = Stack(), (torch.ones(2, 16),)
    with pytest.warns(rewriter.RewriteWarning):
        results = [
            look(model, args, platform="mps", backend="eager") for look in (rewriter.find_matches, rewriter.verify)
        ]
    assert results[0].untouched and results[1].fallbacks
    assert not any(b"rewriter.plan" in pickle.dumps(result.to_dict()) for result in results)
