"""The check, the tuner and the trial of 8 bits on a device that is nearly full."""

import gc
import math
from contextlib import contextmanager

import pytest
import torch
from machine import BACKEND, on_npu, only_a2
from torch.utils._python_dispatch import TorchDispatchMode
from toys import Stack

import rewriter
from rewriter.numerics.tolerance import error
from rewriter.timing.hardware import noting_memory

pytestmark = [only_a2, pytest.mark.filterwarnings("ignore:.*they still run in")]
NPU = torch.device("npu", 0)


@contextmanager
def room_for(size):
    """torch_npu's own allocator enforces the cap."""
    gc.collect()
    torch.npu.empty_cache()
    torch.npu.set_per_process_memory_fraction((torch.npu.memory_reserved() + size) / torch.npu.mem_get_info()[1])
    try:
        yield
    finally:
        torch.npu.set_per_process_memory_fraction(1.0)


class HostCopies(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.is_cpu and not getattr(next(iter(args), None), "is_cpu", True):
            self.numbers += result.numel()
        return result


def test_the_cap_holds():
    with room_for(30 << 20), pytest.raises(torch.OutOfMemoryError):
        torch.empty(64 << 20, dtype=torch.uint8, device="npu")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"precision": "int8", "max_error": 0.05}], ids=["lossless", "int8"])
def test_a_first_call_fits_in_a_few_times_eagers_memory(options):
    """A 41 GB model leaves 23 GB of 64, which is about three times what a block of Wan 14B takes at 75,600 tokens."""
    model, x, peaks = Stack(1, width=128).to("npu", torch.float16), on_npu(torch.randn(49152, 128).half()), {}
    with noting_memory(NPU, peaks, "eager"):
        expected = model(x)
    with room_for(3 * peaks["eager"]):
        assert error(rewriter.optimize(model, backend=BACKEND, strict=True, **options)(x), expected) < 0.05
    report = rewriter.report(model)
    assert not report.unchecked and {note.kind for note in report.fallbacks} <= {"slower"}
    assert sum(linear.dtype == "int8" for linear in report.precision) == (2 if options else 0)
    assert any(site.seconds for site in report.matches)


def with_a_fill(x):
    x[::7] = -1e9


def with_infinities(x):
    x[::7] = -math.inf


@pytest.mark.parametrize(
    ("change", "stays"),
    [
        (torch.neg_, True),
        (with_a_fill, True),
        (with_infinities, True),
        (lambda x: x.mul_(1e30), False),
        (lambda x: x.mul_(1e-25), False),
    ],
)
def test_a_large_result_is_compared_on_the_device_as_on_the_host(change, stays):
    change(exact := torch.randn(600, 500))
    actual = exact * (1 + torch.randn(600, 500) / 500)
    pair = on_npu(actual).T, on_npu(exact).T
    with HostCopies() as copies:
        assert error(*pair) == pytest.approx(error(actual.T, exact.T), rel=1e-3)
    assert (copies.numbers == 0) == stays and 1e-3 < error(*pair) < 3e-3
    pair[0][3, 1] = math.nan
    assert error(*pair) == math.inf
