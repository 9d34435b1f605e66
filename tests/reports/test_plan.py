"""A Plan is data: all that a user is shown can be made again from a copy of it."""

import json
import pickle
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import Function

import rewriter
from rewriter.api import preview
from rewriter.options import Options
from rewriter.plan.graph import PassRun, Plan
from rewriter.plan.model import ModelPlan, Part
from rewriter.reports.files import as_text
from rewriter.reports.pipelines import merged
from rewriter.reports.report import build_report

ENDINGS = (".html", ".svg", ".json", ".py")


def block(x, weight, cos):
    turned = rewriter.ops.rope(F.rms_norm(x, [64]), cos, cos, True)
    near_miss = x * torch.rsqrt(x.pow(2).mean(0, keepdim=True))
    return F.linear(turned, weight), near_miss, torch.einsum("td->t", x)


@pytest.fixture(scope="module")
def plan():
    inputs = torch.randn(3, 8, 64).unbind()
    with mock.patch("rewriter.platforms.cpu.fusions.LEAST_ELEMENTS", 0):
        return preview(Function(block), inputs, None, Options(preview=True, keep_graphs=True))


def test_a_copy_holds_all_of_it(plan):
    again, report = pickle.loads(pickle.dumps(plan)), build_report(plan)
    assert all([report.matches, report.near_misses, report.fusions, report.tuned, report.passes])
    assert build_report(again).to_dict() == report.to_dict()
    assert [as_text(ending, again, "lowered") for ending in ENDINGS] == [as_text(e, plan, "lowered") for e in ENDINGS]


def test_reading_it_needs_no_torch(plan):
    script = """
import pickle, sys
sys.modules["torch"] = None
from rewriter.reports.files import as_text
sys.stdout.buffer.write(as_text(".html", pickle.load(sys.stdin.buffer), "fused").encode())
"""
    result = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(plan), capture_output=True)
    assert result.stdout.decode() == as_text(".html", plan, "fused"), result.stderr


def test_the_json_has_the_documented_fields_and_none_of_the_compiler_s(plan):
    data = build_report(plan).to_dict()
    located = {"op", "module", "source", "component"}
    site = {*located, "kernel", "approximation", "declined", "passed_over", "seconds"}
    assert [set(data[key][0]) for key in ("matches", "fusions", "tuned")] == [site] * 3
    assert set(data["near_misses"][0]) == {*located, "reason"}


def test_editing_a_report_leaves_the_plan_alone(plan):
    build_report(plan).matches[0].declined["mine"] = "a remark"
    assert "mine" not in build_report(plan).matches[0].declined


@pytest.fixture
def with_passes():
    """Two blocks share a graph, and another graph ran two more passes."""
    first, last = PassRun("normalize", "tidy", 0.5, 1, 2, False), PassRun("lower", "tidy", 0.25, 0, 0, False)
    own = [PassRun("fuse", "mine", 1.0, 3, 4, True), PassRun("fuse", "idle", 1.0, 0, 0, True)]
    shared, other = Plan(passes=[first, last]), Plan(passes=[first, *own, last])
    parts = [Part(path, runs=[(graph,)]) for path, graph in zip("abc", [shared, shared, other], strict=True)]
    return build_report(ModelPlan("Model", "cpu", "", {}, [], parts))


def test_passes_are_summed_over_the_distinct_graphs_in_running_order(with_passes):
    runs = json.loads(json.dumps(with_passes.to_dict()))["passes"]
    assert [(x["stage"], x["name"], x["seconds"], x["added"], x["removed"]) for x in runs] == [
        ("normalize", "tidy", 1.0, 2, 4),
        ("fuse", "mine", 1.0, 3, 4),
        ("fuse", "idle", 1.0, 0, 0),
        ("lower", "tidy", 0.5, 0, 0),
    ]


def test_the_short_form_names_only_the_user_s_passes_that_changed_something(with_passes):
    short, rows = str(with_passes), [line.split() for line in with_passes.to_text(verbose=True).splitlines()]
    assert "mine added 3 and removed 4" in short and "idle" not in short and "tidy" not in short
    assert ["normalize", "tidy", "1000.0", "2", "4"] in rows and ["fuse", "idle", "1000.0"] in rows


def test_a_pipeline_keeps_the_passes_of_its_components_apart(with_passes):
    report = merged({"transformer": with_passes, "vae": with_passes}, {"transformer": "Model", "vae": "Model"})
    assert [run.component for run in report.passes] == ["transformer"] * 4 + ["vae"] * 4
    assert "of the nodes in vae" in str(report) and "Passes of vae" in report.to_text(verbose=True)
