import copy
import json

import pytest
import qwen
import torch
from helpers import Function
from torch import Tensor
from toys import Stack
from typer.testing import CliRunner

import rewriter
from rewriter import ops
from rewriter.cli import app
from rewriter.extend import Kernel, Op, Operand, Platform, Rule


@Op
def cube(x: Tensor) -> Tensor:
    return x**3


class SquareIsCube(Rule):
    op = cube
    pattern = Operand("x") * Operand("x")

    def result(self, m):
        return cube(m.x)


class Sloppy(Platform):
    name, device_type = "sloppy", "none"

    def kernels(self, target):
        return [Kernel("big_epsilon", ops.rms_norm, lambda x, weight, eps: ops.rms_norm.plain(x, weight, 0.1))]


def doubling(graph, example_inputs):
    return lambda *inputs: [2 * out for out in graph(*inputs)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("options", "fault", "remedy"),
    [
        ({"rules": [SquareIsCube]}, ("rule", "cube", "blocks.0.norm"), {"disable": ["cube"]}),
        ({"platform": "sloppy"}, ("kernel", "big_epsilon", "blocks.0.norm"), {"disable": ["big_epsilon"]}),
        ({"backend": doubling}, ("backend", "doubling", "blocks.0"), {"backend": "eager"}),
    ],
)
def test_a_planted_fault_is_named_and_its_option_mends_it(monkeypatch, dtype, options, fault, remedy):
    rewriter.register_platform(Sloppy())
    model, args, options = Stack().to(dtype), (torch.randn(4, 32, 16).to(dtype),), {"backend": "eager", **options}
    found = rewriter.verify(model, args, **options).fault
    assert (found.blame, found.name, found.module) == fault
    assert eval(f"dict({found.option})") == remedy
    assert rewriter.verify(model, args, **options | remedy).ok


def test_qwen_image_is_within_the_policy_and_stays_as_it_was():
    model, inputs = qwen.tiny("edit", torch.bfloat16), qwen.inputs("edit", torch.bfloat16, valid=[3, 9])
    before = model(**inputs)[0]
    result = rewriter.verify(model, kwargs=inputs, backend="eager")
    assert result.ok, result
    assert {op: sum(site.op == op for site in result.sites) for op in qwen.counts()} == qwen.counts()
    assert all(1e-4 < site.original_error < 2e-2 for site in result.sites)
    assert 1e-3 < result.original_error < 2e-2
    assert torch.equal(model(**inputs)[0], before)


def test_writes_to_inputs_happen_on_copies():
    args = (torch.randn(4, 8),)
    kept = copy.deepcopy(args)
    result = rewriter.verify(Function(lambda x: torch.rms_norm(x.add_(1), (8,))), args, backend="eager")
    assert result.ok and len(result.sites) == 1
    assert torch.equal(*args, *kept)


def test_a_model_without_weights():
    with pytest.raises(rewriter.RewriteError, match="needs real weights"):
        rewriter.verify(Stack().to("meta"), (torch.empty(2, 16, device="meta"),))


@pytest.mark.parametrize(("flags", "code"), [([], 1), (["--disable", "cube"], 0)])
def test_the_exit_code(tmp_path, flags, code):
    file = tmp_path / "model.py"
    file.write_text(
        "import torch, toys, test_verify\n"
        "model, example_inputs, rules = toys.Stack(), (torch.randn(2, 16),), [test_verify.SquareIsCube]\n"
    )
    result = CliRunner().invoke(app, ["verify", str(file), "--backend", "eager", "--json", *flags])
    assert (result.exit_code, json.loads(result.stdout)["ok"]) == (code, not code)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_convolution_with_a_bias(dtype):
    model = torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Conv2d(3, 8, 1), torch.nn.RMSNorm(8)).to(dtype)
    verdict = rewriter.verify(model, (torch.randn(1, 3, 8, 8).to(dtype),), backend="eager")
    assert verdict.ok
    assert 0 < verdict.original_error < 32 * torch.finfo(dtype).eps
