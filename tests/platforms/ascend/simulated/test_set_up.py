"""Machines where part of the vendor's stack is missing, broken or already in use."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, Spy, assert_within_policy, rewrite
from machine import launched_by, needs_mindiesd, on_npu, only_a2
from simulator import calls, failing
from test_machine import block

import rewriter
from rewriter.platforms.ascend import backends, vendor

pytestmark = [only_a2, needs_mindiesd]


@pytest.fixture(autouse=True)
def probed_afresh():
    probes = [probe for probe in vars(vendor).values() if hasattr(probe, "cache_clear")]
    for probe in probes:
        probe.cache_clear()
    yield
    for probe in probes:
        probe.cache_clear()


def run(**options):
    report = rewrite(block, on_npu(torch.randn(2, 2, 4, 8)), **{"backend": "auto", "strict": False, **options})
    return report.backend, {site.kernel for site in report.matches}


def test_with_a_mindiesd_for_another_torch(monkeypatch, tmp_path):
    (tmp_path / "mindiesd.py").write_text("raise RuntimeError('no plugin for this torch')")
    monkeypatch.delitem(sys.modules, "mindiesd")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(rewriter.RewriteWarning, match="no plugin for this torch.*only torch_npu"):
        assert run() == ("eager", {"addcmul", "npu_fusion_attention"})


def test_after_mindie_has_compiled_something_else_with_its_patterns():
    from mindiesd.compilation import MindieSDBackend

    x = on_npu(torch.randn(2, 3, 8).bfloat16())
    torch.compile(lambda x: x + x * x[:, :1], backend=MindieSDBackend())(x)

    def unsafe_for_them(a):
        return a[:1] + a * a.cos(), F.gelu(a, approximate="tanh")

    assert rewrite(unsafe_for_them, x, backend="auto").backend == "mindiesd"
    assert calls == {}


def test_an_operator_that_the_release_lacks(monkeypatch):
    monkeypatch.setattr(torch.ops, "mindiesd", SimpleNamespace())
    report = rewrite(block, on_npu(torch.randn(2, 2, 4, 8)))
    assert any("has no adaln" in site.declined.get("adaln", "") for site in report.matches)


@pytest.mark.parametrize("backend", ["nvidia", "ascend"])
def test_triton_ascend_is_told_from_triton(monkeypatch, tmp_path, backend):
    (tmp_path / "triton" / "backends" / backend).mkdir(parents=True)
    (tmp_path / "triton" / "__init__.py").touch()
    with monkeypatch.context() as installed:
        installed.syspath_prepend(tmp_path)
        vendor.triton()
    (site,) = rewrite(lambda x: x + x[:, :1] * x.cos(), on_npu(torch.randn(2, 3, 8))).matches
    is_fused = backend == "ascend" and vendor.operator("residual_gate_add").available
    assert site.kernel == ("residual_gate_add" if is_fused else "plain")


def writes_first(x):
    return block(x.mul_(2))


def breaks_first(x):
    x.add_(1)
    torch._dynamo.graph_break()
    return block(x)


@pytest.mark.parametrize("function", [block, writes_first, breaks_first])
def test_an_operator_that_fails_to_run_costs_its_own_sites(function):
    failing.add("aclnnAdaLayerNorm")
    model, x = rewriter.optimize(Function(function)), on_npu(torch.randn(2, 2, 4, 8))
    with pytest.warns(rewriter.RewriteWarning) as warned:
        for ours, theirs in [(x.clone(), x.clone()) for _ in range(2)]:
            assert_within_policy([model(ours), ours], [function(theirs), theirs])
    assert any("the kernel adaln is left out, because" in str(warning.message) for warning in warned)
    report = rewriter.report(model)
    assert {site.kernel for site in report.matches} == {"addcmul", "attention_forward"}
    assert any("aclnnAdaLayerNorm" in site.declined.get("adaln", "") for site in report.matches)
    assert "aclnnAddcmul" in launched_by(model, x)
    with pytest.raises(rewriter.RewriteError, match="adaln"):
        rewriter.optimize(model, strict=True)(x)


def test_an_operator_that_eager_needs_too_raises_eagers_error():
    failing.add("aclnnFlashAttentionScore")
    with pytest.raises(RuntimeError, match="aclnnFlashAttentionScore is not in this CANN"):
        rewriter.optimize(Function(block))(on_npu(torch.randn(2, 2, 4, 8)))


def test_an_unknown_chip(monkeypatch):
    monkeypatch.setattr(torch.npu, "get_soc_version", lambda: 104)
    with pytest.warns(rewriter.RewriteWarning, match="SoC version 104"):
        assert run()[1] == {"plain"}
    assert run(chip="910B")[1] == {"adaln", "attention_forward"}


def test_torchair_gets_no_mindiesd_operator(monkeypatch):
    spy = Spy()
    monkeypatch.setitem(sys.modules, "torchair", SimpleNamespace(CompilerConfig=dict, get_npu_backend=lambda **_: spy))
    assert run(backend="torchair") == ("torchair", {"addcmul", "attention_forward"})
    assert "npu.npu_fusion_attention" in spy.operators


@pytest.mark.parametrize("name", backends.ACL_GRAPHS)
def test_acl_graphs_get_the_graph_form_of_attention(monkeypatch, name):
    assert name in torch.compiler.list_backends()
    monkeypatch.setattr(backends, "named_backend", lambda name: lambda *args, options: Spy()(*args))
    assert run(backend=name) == (name, {"adaln", "npu_fusion_attention_v3"})


def test_complex_arithmetic_that_is_left_is_reported():
    model = rewriter.optimize(Function(lambda x: torch.polar(x, x)[[1, 0]].real), backend="eager")
    with pytest.warns(rewriter.RewriteWarning, match=r"complex64 at .*test_set_up\.py"):
        model(on_npu(torch.randn(4)))
