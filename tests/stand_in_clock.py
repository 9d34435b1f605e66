"""A clock on which time passes only where a test's operator says so, and a platform whose kernels spend it."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import rewriter
from rewriter import ops
from rewriter.extend import Backend, Kernel, Platform
from rewriter.timing import race as timing
from rewriter.timing import stepping

clock = SimpleNamespace(now=0.0, seconds={}, calls=[])


@torch.library.custom_op("test_tuning::spend", mutates_args=())
def spend(x: torch.Tensor, name: str) -> torch.Tensor:
    clock.calls.append((name, x.shape, x.stride(), float(x.sum())))
    seconds = clock.seconds[name]
    clock.now += seconds(x) if callable(seconds) else seconds
    return x.clone()


spend.register_fake(lambda x, name: torch.empty_like(x))


def read_the_clock():
    clock.now += 1e-3  # so each operator takes a millisecond
    return clock.now


def kernel(name, kind=Kernel, factor=1):
    return kind(name, ops.rms_norm, lambda x, weight, eps: F.rms_norm(spend(x, name), [x.size(-1)], None, eps) * factor)


@pytest.fixture
def on(monkeypatch, tmp_path):
    """A platform with these kernels for rms_norm, whose plain form takes about 6 ms."""

    def register(*kernels, backend=None, **seconds):
        platform = type("Timed", (Platform,), {"name": "timed", "device_type": "timed"})()
        platform.kernels = lambda target: kernels
        platform.backend = lambda: Backend("own", backend) if backend else Platform.backend(platform)
        rewriter.register_platform(platform)
        clock.seconds, clock.calls = seconds, []

    monkeypatch.setenv("REWRITER_CACHE_DIR", str(tmp_path))
    for module in (stepping, timing):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=read_the_clock))
    return register
