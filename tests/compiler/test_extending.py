"""Other people's rules and platforms."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from audio_dit import AudioDiT, sample
from helpers import Function, Spy, assert_matches, assert_refuses, assert_within_policy, rewrite
from own_platform import Acme
from own_rule import Head, SoftCap
from rewriter.passes import PASSES, RULES

import rewriter
from rewriter import ops
from rewriter.extend import Number, Operand, aten, call, require
from rewriter.platforms import plugins, registry

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def nothing_stays_registered(monkeypatch):
    plugins.installed.cache_clear()
    yield
    plugins.installed.cache_clear()


def capped(x):
    return torch.tanh(x / 5) * 5


def test_a_rule_belongs_to_one_model():
    x = torch.randn(4, 8) * 50
    models = [rewriter.optimize(Head(8, 8), backend="eager", rules=rules) for rules in ([SoftCap], [])]
    for model in models * 2:
        assert_within_policy(model(x), Head.forward(model, x))
    assert [[site.kernel for site in rewriter.report(model).matches] for model in models] == [["in_place"], []]


def test_a_rule_has_near_misses_and_can_be_disabled():
    x = torch.randn(4, 8)
    assert_refuses("soft_cap", "constants differ", lambda x: torch.tanh(x / 5) * 6, x, rules=[SoftCap])
    assert_refuses("soft_cap", None, capped, x, rules=[SoftCap], disable=["soft_cap"])


def test_a_rule_is_exported_and_verified(tmp_path):
    model, args = Function(capped), (torch.randn(4, 8),)
    rewriter.export(model, tmp_path / "graph.py", args, rules=[SoftCap])
    assert "soft_cap" in (tmp_path / "graph.py").read_text()
    verification = rewriter.verify(model, args, rules=[SoftCap], backend="eager")
    assert [(site.op, site.kernel, site.ok) for site in verification.sites] == [("soft_cap", "in_place", True)]


def test_the_docs_link_each_example_and_quote_only_from_them():
    text = (ROOT / "docs" / "extending.md").read_text()
    examples = {path.name: path.read_text() for path in (ROOT / "examples").glob("own_*.py")}
    assert [name for name in examples if f"(../examples/{name})" not in text] == []
    quotes = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert quotes
    assert [quote for quote in quotes if not any(quote in code for code in examples.values())] == []


def test_the_example_kernel(capsys):
    runpy.run_path(str(ROOT / "examples" / "own_kernel.py"), run_name="__main__")
    assert re.search(r"attention +1 +acme", capsys.readouterr().out)


def test_the_docs_give_each_ops_signature_and_name_each_rule_and_pass():
    text = (ROOT / "docs" / "ops.md").read_text()
    signatures = [f"{name}({', '.join(getattr(ops, name).parameters)})" for name in ops.__all__]
    names = [*signatures, *(type(rule).__name__ for rule in RULES), *(step.name for step in PASSES)]
    assert [name for name in names if f"`{name}`" not in text] == []


def test_the_example_platform(capsys):
    runpy.run_path(str(ROOT / "examples" / "own_platform.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "On acme with acme: 1 rms_norm" in printed
    assert "acme_rms_norm" in printed
    report = assert_matches("rms_norm", lambda x: torch.rms_norm(x, (5,)), torch.randn(2, 5), platform="acme")
    assert report.matches[0].declined == {"acme_rms_norm": "it takes rows of a multiple of 8"}


def test_entry_points(tmp_path, monkeypatch):
    info = tmp_path / "acme-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[rewriter.platforms]\nacme = own_platform:Acme\nbroken = no_such_package:Chip\n"
        "[rewriter.rules]\nsoft_cap = own_rule:SoftCap\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(rewriter.RewriteWarning, match="broken is left out.*no_such_package"):
        assert isinstance(registry.find_platform("acme"), Acme)
    assert_matches("soft_cap", capped, torch.randn(4, 8))


def test_the_audio_sampler_compiles_once():
    model, spy = AudioDiT(width=64, depth=3, heads=2).eval(), Spy()
    expected = sample(model)
    assert_within_policy(sample(rewriter.optimize(model, backend=spy, strict=True)), expected)
    assert len(spy.graphs) == 2  # the block and the last norm
    assert rewriter.report(model).counts == {"rms_norm": 7, "rope": 6, "attention": 3, "gelu_mlp": 3}


@pytest.mark.parametrize(
    ("operator", "advice"),
    [
        (torch.nn.functional.silu, "write aten.silu.default. "),
        (torch.Tensor.softmax, "write aten.softmax.int"),
        (aten.mul, "write aten.mul.Tensor or aten.mul.Scalar"),
        (capped, "such as aten.silu.default"),
    ],
)
def test_a_pattern_of_something_that_no_graph_holds_says_what_to_write(operator, advice):
    with pytest.raises(TypeError, match=advice):
        call(operator, Operand("x"))


@pytest.mark.parametrize(
    ("pattern", "function"),
    [
        (call(aten.rsqrt.default, Operand("x")), torch.rsqrt),
        (call(aten.div.Tensor, Operand("x"), 49), lambda x: x / 49),
        (Operand("x") / 49, lambda x: x / 49),
        (call(aten.pow.Tensor_Scalar, Operand("x"), Number("n")), lambda x: x**3),
        (call(aten.sub.Tensor, Operand("x"), call(aten.neg.default, Operand("x"))), lambda x: x - -x),
    ],
)
def test_a_pattern_may_be_written_as_the_graph_shows_it(pattern, function):
    rule = type("AsShown", (SoftCap,), {"pattern": pattern, "check": lambda *_: require(False, "it was found")})
    assert_refuses("soft_cap", "it was found", function, torch.rand(4, 8) + 1, rules=[rule])
    assert_refuses("soft_cap", None, torch.sqrt, torch.rand(4, 8), rules=[rule])


def test_one_rule_or_pass_can_be_disabled():
    def two_norms(x):
        return torch.rms_norm(x, (8,)), x * torch.rsqrt(torch.dropout(x, 0, False).pow(2).mean(-1, keepdim=True))

    def sites(*disable):
        return rewrite(two_norms, torch.randn(4, 8), disable=disable).counts["rms_norm"]

    assert [sites(), sites("StockRMSNorm"), sites("drop_no_ops"), sites("RMSNorm", "StockRMSNorm")] == [2, 1, 1, 0]
