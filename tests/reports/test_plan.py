"""A Plan is data: all that a user is shown can be made again from its JSON."""

import json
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
from rewriter.plan.model import ModelPlan
from rewriter.reports.files import as_text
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


def test_the_json_holds_all_of_it(plan):
    again, report = ModelPlan.from_json(plan.to_json()), build_report(plan)
    assert all([report.matches, report.near_misses, report.fusions, report.tuned])
    assert (again.to_json(), build_report(again)) == (plan.to_json(), report)
    assert [as_text(ending, again, "lowered") for ending in ENDINGS] == [as_text(e, plan, "lowered") for e in ENDINGS]


def test_reading_it_needs_no_torch(plan):
    script = """
import sys
sys.modules["torch"] = None
from rewriter.plan.model import ModelPlan
from rewriter.reports.files import as_text
print(as_text(".html", ModelPlan.from_json(sys.stdin.read()), "fused"), end="")
"""
    result = subprocess.run([sys.executable, "-c", script], input=plan.to_json(), capture_output=True, text=True)
    assert result.stdout == as_text(".html", plan, "fused"), result.stderr


def test_another_version_is_refused(plan):
    with pytest.raises(rewriter.RewriteError, match="version 2"):
        ModelPlan.from_json(json.dumps(json.loads(plan.to_json()) | {"version": 2}))
