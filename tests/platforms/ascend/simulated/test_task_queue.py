"""An error that ends the device's task queue reaches the caller, whoever meets it first."""

import os
import subprocess
import sys
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from helpers import Function
from machine import on_npu, only_a2
from simulator import failing, failing_late
from simulator.runtime import queue
from toys import Stack

import rewriter
from rewriter.cli import doctor
from rewriter.numerics.dry_run import dry_run

pytestmark = only_a2
NORM = "aclnnRmsNorm"


def lost(launch):
    return pytest.raises(rewriter.RewriteError, match=f"(?s)no longer computes.*{launch} failed")


def test_the_simulated_queue_raises_once_and_then_drops_its_work():
    x = on_npu(torch.ones(4))
    failing_late.add("aclnnSin")
    x.sin()
    with pytest.raises(RuntimeError, match="aclnnSin failed"):
        torch.npu.synchronize()
    assert x.add_(1).tolist() == [1] * 4 and not queue.has_hung
    torch.npu.current_stream().record_event().synchronize()
    assert queue.has_hung


@pytest.mark.slow
def test_the_vendors_own_queue_does_the_same():
    """Without the simulator behind it, every launch fails, and here it does so in torch_npu's thread."""
    code = """
import os, torch, torch_npu
from rewriter.numerics.liveness import DeviceLost, require_live_devices
x = torch.empty(4, device="npu")
try:
    x.sin(), torch.npu.synchronize()
except RuntimeError as error:
    x.sin(), torch.npu.synchronize()
    try:
        require_live_devices(x, error)
    except DeviceLost as lost:
        print("lost:", lost.__cause__ is error and "aclnnSin" in str(lost), flush=True)
os._exit(0)
"""
    environment = {**os.environ, "TASK_QUEUE_ENABLE": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=300)
    assert "lost: True" in done.stdout, done.stderr


@pytest.mark.parametrize(("rows", "check"), [(4, True), (4, False), (4096, True)], ids=["check", "no check", "tuner"])
def test_on_a_first_call(rows, check):
    model, x = rewriter.optimize(Stack().to("npu"), check=check), on_npu(torch.randn(rows, 16))
    failing_late.add(NORM)
    with lost(NORM) as raised:
        model(x)
    assert NORM in str(raised.value.__cause__) and not queue.has_hung
    assert rewriter.report(model).fallbacks == []


def test_on_a_later_call():
    model, x = rewriter.optimize(Stack().to("npu")), on_npu(torch.randn(4, 16))
    model(x)
    failing_late.add(NORM)
    with lost(NORM):
        model(x)


def test_in_the_search_for_a_culprit():
    def wrong_backend(graph, example_inputs):
        def run(*inputs):
            results = [x + 1 for x in graph(*inputs)]
            failing_late.add(NORM)
            return results

        return run

    with lost(NORM):
        rewriter.optimize(Stack().to("npu"), backend=wrong_backend)(on_npu(torch.randn(4, 16)))


@pytest.mark.parametrize("max_error", [None, 0.05])
def test_in_the_trial_of_eight_bits(max_error):
    model = rewriter.optimize(Stack(2, width=64).to("npu", torch.float16), precision="int8", max_error=max_error)
    failing_late.update(f"aclnnDynamicQuant{form}" for form in ("", "V2", "V3", "V4"))
    with lost("aclnnDynamicQuant.*"):
        model(on_npu(torch.randn(32, 64).half()))


def test_between_the_blocks_of_a_rehearsal():
    x = on_npu(torch.ones(4))
    failing_late.add("aclnnSin")
    with lost("aclnnSin"), dry_run(Function(torch.sin), [x], None):
        x.sin().cos()


def test_after_other_code_has_swallowed_the_error():
    x = on_npu(torch.randn(4, 8))
    failing_late.add("aclnnSin")
    with suppress(RuntimeError):
        x.sin().cos()
    with pytest.raises(rewriter.RewriteError, match="no longer computes"):
        rewriter.optimize(Function(lambda x: F.rms_norm(x, [8])), check=False)(x)


def test_the_doctor_names_the_kernel(monkeypatch):
    monkeypatch.setattr(doctor, "SIZES", [(2, 11, 3, 128)])
    on_npu(torch.ones(1))
    failing_late.add(NORM)
    (row,) = doctor._rows_of(doctor.find_platform("ascend"), "npu_rms_norm", "rms_norm")
    assert (row.verdict, "no longer computes" in row.detail, NORM in row.detail) == ("FAILED", True, True)


@pytest.mark.filterwarnings("ignore::rewriter.RewriteWarning")
def test_an_error_that_leaves_the_queue_alive_costs_only_its_kernel():
    model, x = Stack().to("npu"), on_npu(torch.randn(4096, 16))
    expected = model(x)
    failing.add(NORM)
    torch.testing.assert_close(rewriter.optimize(model)(x), expected, atol=1e-4, rtol=1e-4)
    assert {site.kernel for site in rewriter.report(model).matches if site.op == "rms_norm"} == {"plain"}
