import json
import os
import signal
import subprocess
import sys

import pytest
import qwen
import torch
from helpers import Function
from toys import Stack
from typer.testing import CliRunner

import rewriter
from rewriter import ops
from rewriter.cli import app
from rewriter.extend import Kernel, Platform
from rewriter.platforms import gpu, registry
from rewriter.platforms.ascend import vendor

without_vendor = pytest.mark.skipif(vendor.is_installed("torch_npu"), reason="needs a machine without torch_npu")


@pytest.mark.parametrize(
    ("devices", "hip", "name"),
    [
        (["cpu"], None, "cpu"),
        (["meta"], None, "cpu"),
        (["cpu", "cuda"], None, "cuda"),
        (["cuda"], "6.4", "rocm"),
        (["mps"], None, "mps"),
        (["xpu"], None, "xpu"),
    ],
)
def test_detection(monkeypatch, devices, hip, name):
    monkeypatch.setattr(torch.version, "hip", hip)
    assert registry.detect_platform(map(torch.device, devices)).name == name


@pytest.mark.parametrize(("triton", "backend"), [(object(), "inductor"), (None, "eager")])
def test_gpus_use_inductor_where_triton_is_installed(monkeypatch, triton, backend):
    monkeypatch.setattr(gpu, "find_spec", lambda name: triton)
    assert registry.find_platform("rocm").backend().name == backend


@without_vendor
def test_ascend_without_torch_npu_says_what_to_install():
    model = Stack()
    with pytest.raises(rewriter.RewriteError, match="pip install torch_npu"):
        rewriter.optimize(model, platform="ascend")
    assert "forward" not in vars(model.final)


@without_vendor
@pytest.mark.parametrize(
    ("chip", "dtype", "kernels"),
    [
        ("950", torch.bfloat16, {"npu_gelu", "npu_rms_norm", "adaln_v2", "norm_rope_concat", "attention_forward"}),
        ("duo", torch.bfloat16, set()),
    ],
)
def test_a_preview_needs_no_vendor_package(chip, dtype, kernels):
    model, inputs = qwen.tiny(dtype=dtype, blocks=1), qwen.inputs(dtype=dtype, batch=1)
    report = rewriter.find_matches(model, kwargs=inputs, platform="npu", chip=chip)
    assert (report.platform, report.counts, report.fallbacks) == ("ascend", qwen.counts(1), [])
    assert {site.kernel for site in report.matches} == kernels | {"plain"}
    assert all(site.declined for site in report.matches if site.kernel == "plain")


def test_an_approximation_is_in_the_report():
    report = rewriter.find_matches(
        Stack(), (torch.randn(2, 16),), platform="ascend", kernels={"gelu_mlp": "npu_fast_gelu"}
    )
    assert "differs from tanh GELU" in str(report)


def test_a_chosen_kernel_that_the_device_lacks_is_in_the_report():
    report = rewriter.find_matches(Stack(), (torch.randn(2, 16),), kernels={"rms_norm": "npu_rms_norm"})
    assert all("does not have it" in site.declined["npu_rms_norm"] for site in report.matches if site.op == "rms_norm")


@pytest.mark.parametrize(
    ("options", "valid"),
    [
        ({"chip": "a9"}, "duo"),
        ({"kernels": {"rope": "npu_gelu"}}, "npu_rotary_mul"),
        ({"kernels": {"gelu": "plain"}}, "gelu_mlp"),
    ],
)
def test_unknown_chips_and_kernels(options, valid):
    with pytest.raises(ValueError, match=f"choose from: .*{valid}"):
        rewriter.optimize(Stack(), **options)


def test_a_cpu_model_imports_no_vendor_package(tmp_path):
    for name in ("torch_npu", "mindiesd"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(3)")
    code = "import rewriter, torch; print(rewriter.find_matches(torch.nn.RMSNorm(4), (torch.ones(4),)).counts)"
    assert b"rms_norm" in subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True).stdout


@without_vendor
def test_the_doctor_says_why():
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 0
    assert all(word in result.stdout for word in ("cpu", "rocm", "mps", "MindIE compile", "torch_npu is not installed"))


def test_the_doctor_fails_a_wrong_kernel(monkeypatch):
    class Faulty(Platform):
        name, device_type = "faulty", "cpu"

        def kernels(self, target):
            return [
                Kernel("right", ops.rope, ops.rope.plain),
                Kernel("wrong", ops.rope, lambda *a: ops.rope.plain(*a[:3], False)),
            ]

    rewriter.register_platform(Faulty())
    monkeypatch.setattr("rewriter.cli.doctor.SIZES", [(2, 11, 3, 16)])
    result = CliRunner().invoke(app, ["doctor", "--check", "--platform", "faulty", "--json"])
    checks = json.loads(result.stdout)["checks"]["faulty on cpu"]
    assert result.exit_code == 1
    assert all((c["verdict"] == "FAILED") == (c["kernel"] == "wrong" and "interleaved" in c["case"]) for c in checks)


@without_vendor
@pytest.mark.parametrize(("given", "chip"), [("910B", "a2"), ("910c", "a3"), ("310P", "duo"), (None, "a2")])
def test_a_preview_names_its_chip_and_what_it_assumed(given, chip):
    report = rewriter.find_matches(torch.nn.RMSNorm(8), (torch.randn(2, 8),), platform="ascend", chip=given)
    stored = report.to_dict()
    assert (stored["chip"], stored["versions"]["torch"]) == (chip, torch.__version__)
    assert ["mindiesd" in assumption for assumption in stored["assumptions"]] == ([True] if given else [False, True])
    assert all(assumption in repr(report) for assumption in report.assumptions)


@without_vendor
@pytest.mark.parametrize(
    ("release", "hint"),
    [
        ("2.8.0", "CANN 9.0.0.*torch_npu==2.8.0.post4 torch==2.8.0`.*add mindiesd 3.0.0"),
        ("2.10.0", "CANN 9.1.0.*torch_npu==2.10.0.post4 torch==2.10.0`.*mindiesd 3.1.0.*mindiesd 3.0.0"),
        ("2.16.0", "CANN 9.1.0.*torch_npu==2.12.0 torch==2.12.0`.*add mindiesd 3.1.0"),
    ],
)
def test_the_install_hint_names_a_set_that_exists(monkeypatch, release, hint):
    monkeypatch.setattr(torch, "__version__", f"{release}+cpu")
    with pytest.raises(rewriter.RewriteError, match=hint):
        rewriter.optimize(Stack(), "ascend")


@pytest.mark.parametrize(
    ("cann", "driver", "release", "mindie", "fault"),
    [
        ("9.1.0", "2.12.0", "2.12.0", "3.1.0", None),
        ("9.1.1", "2.10.0.post6", "2.10.0", "3.0.0", None),
        ("9.1.0", "2.9.0", "2.9.0", "3.0.0", "goes with CANN 8.5.0"),
        ("9.1.0", "2.12.0", "2.11.0", "3.1.0", "goes with torch 2.12.0"),
        ("9.1.0", "2.12.0", "2.12.0", "3.0.0", "no plugin for torch 2.12"),
        ("9.0.0", "2.10.0", "2.10.0", "3.1.0", "built with CANN 9.1"),
        ("9.1.0", "2.14.0", "2.14.0", "4.0.0", "in no set"),
    ],
)
def test_the_doctor_says_whether_the_releases_belong_together(monkeypatch, cann, driver, release, mindie, fault):
    from rewriter.platforms.ascend import releases

    monkeypatch.setattr(torch, "__version__", f"{release}+cpu")
    monkeypatch.setattr(releases, "versions", lambda *names: {"torch_npu": driver, "mindiesd": mindie})
    monkeypatch.setattr(releases.vendor, "cann", lambda: releases.Capability("CANN", True, cann))
    found = releases.matching()
    assert found.available == (fault is None) and (fault or f"CANN {cann}, torch_npu {driver}") in found.detail


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_kernel_that_ends_its_process_is_a_row_of_the_doctors(monkeypatch):
    def crash(x, weight, eps):
        os.kill(os.getpid(), signal.SIGKILL)

    platform = type("New", (Platform,), {"name": "new", "device_type": "new"})()
    platform.device = lambda: torch.device("cpu")
    platform.kernels = lambda _: [
        Kernel("crash", ops.rms_norm, crash),
        Kernel("sound", ops.rms_norm, ops.rms_norm.plain),
    ]
    rewriter.register_platform(platform)
    monkeypatch.setattr("rewriter.cli.doctor.SIZES", [(2, 11, 3, 16)])
    result = CliRunner().invoke(app, ["doctor", "--check", "--platform", "new", "--json"])
    (rows,) = json.loads(result.stdout)["checks"].values()
    assert result.exit_code == 1 and "SIGKILL" in rows[0]["detail"]
    assert {(row["kernel"], row["verdict"]) for row in rows} == {("crash", "FAILED"), ("sound", "ok")}


@pytest.mark.skipif(torch.__version__ < "2.8", reason="an older Dynamo does not tell which code it traced")
def test_a_preview_warns_of_float64_only_if_the_code_has_no_other_branch():
    def always(x):
        return torch.nn.functional.rms_norm(x.double().cos().float(), (8,))

    def by_device(x):
        return x if x.device.type == "npu" else always(x)

    def kinds(function):
        report = rewriter.find_matches(Function(function), (torch.empty(2, 8, device="meta"),), platform="ascend")
        return [note.kind for note in report.fallbacks]

    assert (kinds(always), kinds(by_device)) == (["dtype"], [])


@pytest.mark.parametrize(("chip", "dtype"), [("a5", "fp8"), ("a2", "bfloat16")])
def test_a_preview_tells_which_chip_has_fp8(chip, dtype):
    with torch.device("meta"):
        model, x = Stack(2, width=64).bfloat16(), torch.empty(2, 20, 64, dtype=torch.bfloat16)
    report = rewriter.find_matches(model, (x,), platform="ascend", chip=chip, precision="fp8")
    assert {record.dtype for record in report.precision} == {dtype}
    assert {note.kind for note in report.fallbacks} == ({"no kernel"} if chip == "a2" else set())
