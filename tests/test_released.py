"""What was written against a release, or stored by one, still works. stored/make.py wrote the files."""

import copy
import inspect
import io
import json
import pickle
import pickletools
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import assert_within_policy, error
from toys import COUNTS, Block, Stack
from typer.testing import CliRunner

import rewriter
from rewriter import ops
from rewriter.cli import app
from rewriter.extend import Kernel
from rewriter.stored import pickles

STORED = Path(__file__).parent / "stored" / "fd75cf7"


def stored(name):
    return json.loads((STORED / name).read_text())


@pytest.fixture
def saved():
    return torch.load(STORED / "model.pt", weights_only=False)


def test_a_saved_model_is_still_optimized_with_its_options(saved):
    for model in (saved["model"], copy.deepcopy(saved["model"]), pickle.loads(pickle.dumps(saved["model"]))):
        assert_within_policy(model(saved["x"]), saved["expected"])
        report = rewriter.report(model)
        assert (report.counts, report.backend, report.fallbacks) == (COUNTS, "eager", [])
        assert {site.kernel for site in report.matches} == {"onednn", "plain"}
        assert [(note.module, note.kind) for note in report.untouched] == [("", "glue"), ("head", "no match")]
        assert not any("forward" in vars(module) for module in rewriter.restore(model).modules())


def test_a_stored_report_is_compared_with(saved, tmp_path):
    assert rewriter.find_matches(Stack(), (saved["x"],)).lost_since(stored("report.json")) == {}
    (tmp_path / "model.py").write_text("import torch, toys\nmodel, example_inputs = toys.Stack(), (torch.ones(2, 16),)")
    command = ["show-matches", str(tmp_path / "model.py"), "--expect", str(STORED / "report.json")]
    assert [CliRunner().invoke(app, command + more).exit_code for more in ([], ["--disable", "rms_norm"])] == [0, 1]


def shape_of(data):
    """Each path of keys, with the type at its end."""
    if isinstance(data, list):
        return {path for item in data for path in shape_of(item)}
    items = data.items() if isinstance(data, dict) else ()
    return {(key, *path) for key, item in items for path in shape_of(item)} or {(type(data),)}


def test_the_json_keeps_its_fields(saved, tmp_path):
    rewriter.export(Stack(), tmp_path / "graph.json", (saved["x"],))
    saved["model"](saved["x"])
    report = json.loads(json.dumps(rewriter.report(saved["model"]).to_dict()))
    assert shape_of(stored("report.json")) <= shape_of(report)
    assert shape_of(stored("graph.json")) <= shape_of(json.loads((tmp_path / "graph.json").read_text()))


def test_exported_code_runs_in_a_new_process():
    script = f"""
import inspect, runpy, torch, toys
block, x = toys.Block(), torch.randn(2, 16)
known = {{"x": x, **{{name.replace(".", "_"): weight for name, weight in block.named_parameters()}}}}
for name in ("fused.py", "lowered.py"):
    graph = runpy.run_path({str(STORED)!r} + "/" + name)["blocks"]
    with torch.no_grad():
        torch.testing.assert_close(graph(**known)[0], block(x))
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, check=True)


def norm(x, weight, eps):
    return ops.rms_norm.plain(x, weight, eps)


def test_a_model_saved_now_names_only_public_and_stable_things(saved):
    kernels = {"rms_norm": Kernel("own", ops.rms_norm, norm)}
    torch.save(rewriter.optimize(saved["model"], backend="eager", kernels=kernels), file := io.BytesIO())
    pickled = pickle.dumps(saved["model"], protocol=2)
    names = {name for code, name, _ in pickletools.genops(pickled) if code.name == "GLOBAL" and "rewriter" in name}
    assert names == {"rewriter _revive", "rewriter.ops rms_norm"}
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_within_policy(model(saved["x"]), saved["expected"])
    assert "own" in {site.kernel for site in rewriter.report(model).matches}


def test_a_model_in_format_2_opens_without_its_hooks():
    saved = torch.load(STORED.with_name("4c9bf2d") / "model.pt", weights_only=False)
    model = saved["model"]
    assert_within_policy(model(saved["x"]), saved["expected"])
    assert (rewriter.report(model).counts, model._forward_hooks, model._forward_pre_hooks) == (COUNTS, {}, {})


def test_a_file_in_format_1_gives_its_options_and_its_choice_of_precision(tmp_path):
    def choice():
        return {linear.module: linear.dtype for linear in rewriter.report(model).precision}

    folder, model = STORED.with_name("4c9bf2d"), Stack(width=32)
    saved = torch.load(folder / "int8.pt")
    model.load_state_dict(saved["weights"])
    with pytest.warns(rewriter.RewriteWarning, match="is compiled again"):
        rewriter.load(model, folder / "int8.rw", strict=True)
    torch.testing.assert_close(model(saved["x"]), saved["expected"], atol=1e-3, rtol=1e-3)
    report = rewriter.report(model)
    assert (report.backend, report.counts, choice()) == ("eager", {"gelu_mlp": 3}, saved["dtypes"])
    assert report.budget[0].extra_passes == 2  # which only confirm it
    rewriter.save(model, tmp_path / "file")
    rewriter.load(rewriter.restore(model), tmp_path / "file", max_compiles=0, strict=True)(saved["x"])
    assert choice() == saved["dtypes"]


def test_a_whole_model_keeps_its_choice_of_precision_and_its_rules_patterns():
    saved = torch.load(STORED.with_name("4c9bf2d") / "int8_model.pt", weights_only=False)
    torch.testing.assert_close(saved["model"](saved["x"]), saved["expected"], atol=1e-3, rtol=1e-3)
    report = rewriter.report(saved["model"])
    assert {linear.dtype for linear in report.precision} == {"int8", "float32"} and report.budget[0].extra_passes == 2


def test_exported_code_in_eight_bits_runs():
    block, x = Block(32), torch.randn(40, 32)
    graph = runpy.run_path(str(STORED.with_name("4c9bf2d") / "int8_lowered.py"))["blocks"]
    known = {"x": x, **{name.replace(".", "_"): weight for name, weight in block.named_parameters()}}
    (result,) = graph(*(known.get(name, len(x)) for name in inspect.signature(graph).parameters))
    assert 1e-4 < error(result, block(x)) < 0.01


def test_a_model_from_a_newer_release_says_so(monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(pickles, "VERSION", pickles.VERSION + 1)
        pickled = pickle.dumps(rewriter.optimize(Stack()))
    with pytest.raises(rewriter.RewriteError, match="newer rewriter"):
        pickle.loads(pickled)
