"""Machines where part of the vendor's stack is missing, broken or already in use."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, Spy, rewrite
from mindiesd.compilation.passes.register_pattern_to_pass import patterns
from simulator import CHIP, calls

import rewriter
from rewriter.platforms.ascend import backends, vendor

pytestmark = pytest.mark.skipif(CHIP != "a2", reason="the same on every chip")


@pytest.fixture(autouse=True)
def probed_afresh():
    probes = [probe for probe in vars(vendor).values() if hasattr(probe, "cache_clear")]
    for probe in probes:
        probe.cache_clear()
    yield
    for probe in probes:
        probe.cache_clear()


def block(x):
    x = F.layer_norm(x, (8,)) * (1 + x[0]) + x[1]
    return F.scaled_dot_product_attention(x, x, x)


def run(**options):
    report = rewrite(
        block, torch.randn(2, 2, 4, 8), **{"platform": "ascend", "backend": "auto", "strict": False, **options}
    )
    return report.backend, {site.kernel for site in report.matches}


def test_without_mindiesd(monkeypatch):
    monkeypatch.setattr(vendor, "is_installed", lambda package: package == "torch_npu")
    assert run() == ("eager", {"addcmul", "npu_fusion_attention"})


def test_with_a_mindiesd_for_another_torch(monkeypatch, tmp_path):
    (tmp_path / "mindiesd.py").write_text("raise RuntimeError('no plugin for this torch')")
    monkeypatch.delitem(sys.modules, "mindiesd")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(rewriter.RewriteWarning, match="no plugin for this torch.*only torch_npu"):
        assert run() == ("eager", {"addcmul", "npu_fusion_attention"})


def test_when_it_is_too_late_for_the_switches(monkeypatch):
    from mindiesd.compilation.patterns import GELUPatternGroup

    monkeypatch.setitem(patterns.pattern_replacements, GELUPatternGroup[0].name(), None)
    with pytest.warns(rewriter.RewriteWarning, match="too late to turn off MindIE-SD's enable_fast_gelu"):
        assert run() == ("eager", {"adaln", "attention_forward"})


def test_an_unknown_chip(monkeypatch):
    monkeypatch.setattr(torch.npu, "get_soc_version", lambda: 104)
    with pytest.warns(rewriter.RewriteWarning, match="SoC version 104"):
        assert run()[1] == {"plain"}
    assert run(chip="a2")[1] == {"adaln", "attention_forward"}


def test_torchair_gets_no_mindiesd_operator(monkeypatch):
    spy = Spy()
    monkeypatch.setitem(sys.modules, "torchair", SimpleNamespace(CompilerConfig=dict, get_npu_backend=lambda **_: spy))
    assert run(backend="torchair") == ("torchair", {"addcmul", "attention_forward"})
    assert "npu.npu_fusion_attention" in spy.operators


@pytest.mark.parametrize("name", backends.ACL_GRAPHS)
def test_acl_graphs_get_the_graph_form_of_attention(monkeypatch, name):
    assert name in torch.compiler.list_backends()
    monkeypatch.setattr(backends, "named_backend", {name: Spy()}.get)
    assert run(backend=name) == (name, {"adaln", "npu_fusion_attention_v3"})


def test_complex_arithmetic_that_is_left_is_reported():
    model = rewriter.optimize(Function(lambda x: torch.polar(x, x)[[1, 0]].real), "ascend", backend="eager")
    with pytest.warns(rewriter.RewriteWarning, match=r"complex64 at .*test_set_up\.py"):
        model(torch.randn(4))


def test_a_preview_calls_no_vendor_operator():
    calls.clear()
    report = rewriter.find_matches(Function(block), (torch.randn(2, 2, 4, 8),), platform="ascend")
    assert ({site.kernel for site in report.matches}, calls) == ({"adaln", "attention_forward"}, {})
