"""What a reviewer reads in a terminal, and what `--expect` notices."""

import copy
import json

import qwen
import torch
from toys import Block, Stack
from typer.testing import CliRunner

import rewriter
from rewriter.cli import app
from rewriter.platforms.registry import platforms

X = torch.ones(2, 16)


def of_qwen(**options):
    model, inputs = qwen.tiny(dtype=torch.bfloat16, blocks=1), qwen.inputs(dtype=torch.bfloat16)
    return rewriter.find_matches(model, kwargs=inputs, **options)


class Broken(Block):
    def forward(self, x):
        normed = self.norm(x)
        torch._dynamo.graph_break()
        return x + self.mlp(normed)


class Shattered(Block):
    def forward(self, x):
        normed = self.norm(x)
        torch._dynamo.graph_break()
        y = self.mlp(normed)
        torch._dynamo.graph_break()
        return x + y


def test_a_lost_fusion_is_a_loss():
    before, after = of_qwen(platform="ascend"), of_qwen(platform="ascend", disable=["norm_rope_qkv", "joint_rope"])
    assert after.counts == before.counts and after.lost_since(before)["the fusion norm_rope_qkv"] == (1, 0)
    assert "modulated_norm on adaln" in of_qwen(platform="ascend", disable=["adaln"]).lost_since(before)
    assert before.lost_since(json.loads(json.dumps(before.to_dict()))) == {}


def test_a_lost_kernel_and_a_new_break_are_losses_and_their_opposites_are_not():
    whole = rewriter.find_matches(Stack(), (X,), platform="ascend")
    plain = rewriter.find_matches(Stack(), (X,), platform="ascend", disable=["npu_rms_norm"])
    broken = rewriter.find_matches(Stack(block=Broken), (X,), platform="ascend")
    assert plain.lost_since(whole) == {"rms_norm on npu_rms_norm": (4, 0)}
    assert broken.lost_since(whole) == {"the count of regions with the fallback 'graph break'": (0, 3)}
    assert [*rewriter.find_matches(Stack(block=Shattered), (X,), platform="ascend").lost_since(broken).values()] == [
        (6, 9)
    ]
    assert whole.lost_since(plain) == whole.lost_since(broken) == broken.lost_since(broken) == {}


def test_a_matter_of_timing_is_no_loss(measured, monkeypatch):
    monkeypatch.setattr("rewriter.platforms.cpu.fusions.LEAST_ELEMENTS", 0)
    reports = []
    for winners in ("norm_rope residual_norm attention", "joint_rope", ""):
        times = {"plain": 1, **dict.fromkeys(["cpp_flash", "cpp_norm_rope", "cpp_residual_norm"], 0.5)}
        slower = dict.fromkeys(times, 2) | {"plain": 1}
        measured(lambda kind, w=winners, t=times, s=slower: t if kind.partition("[")[0] in w.split() else s)
        reports.append(of_qwen())
    assert len({tuple(x.op for x in report.fusions) for report in reports}) == 3
    assert not any(a.lost_since(b) for a in reports for b in reports)
    measured(plain=1)
    assert "attention on cpp_flash" in of_qwen(disable=["cpp_flash"]).lost_since(reports[0])


def test_the_report_leads_with_what_is_wrong_and_fits_80_columns():
    report = rewriter.find_matches(Stack(12, Broken), (X,))
    short, long = str(report), report.to_text(verbose=True)
    assert short.index("graph break") < short.index("What to do") < short.index("Runs in its plain form")
    assert "too small to gain" in long and "too small to gain" not in short and len(short.splitlines()) < 35
    assert max(map(len, long.splitlines() + short.splitlines())) <= 80
    assert "blocks.[0-11]" in short and "test_review.py:" in short


def test_verify_folds_like_blocks():
    result = rewriter.verify(copy.deepcopy(Stack(12)), (X,), backend="eager")
    lines = str(result).splitlines()
    assert lines[0].startswith("Within the policy") and len(lines) < 15 < len(result.to_text(True).splitlines())
    assert max(map(len, lines)) <= 80


def test_the_help_lists_the_platforms_and_backends():
    words = (
        CliRunner()
        .invoke(app, ["show-matches", "--help"], env={"COLUMNS": "400"})
        .stdout.replace(",", " ")
        .replace(".", " ")
        .split()
    )
    assert {x.name for platform in platforms() for x in (platform, *platform.named_backends())} <= set(words)
