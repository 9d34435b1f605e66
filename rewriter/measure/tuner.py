"""Chooses among kernels by a short measurement, which is cached, so that no machine gets slower."""

import json
import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from rewriter.engine.refusal import require
from rewriter.measure.timing import seconds_of
from rewriter.plan.cache import cached_file, digest
from rewriter.plan.graph import PLAIN

Runners = Mapping[str, Callable[[], Tensor]]  # by kernel; PLAIN is PyTorch's own
_MIN_ROUNDS, _MAX_ROUNDS, _SECONDS = 3, 15, 0.3
_MARGIN = 1.05  # a smaller lead is noise, and goes to PyTorch
_HOPELESS = 3  # a runner that is this many times slower than the best is not timed again


def winner(seconds: Mapping[str, float]) -> str:
    return min(seconds, key=lambda name: seconds[name] / (_MARGIN if name == PLAIN else 1))


def require_win(kernel: str, seconds: Mapping[str, float], where: str) -> None:
    require(kernel in seconds, f"it fails, or its result differs from PyTorch's, {where}")
    best = winner(seconds)
    rival = "PyTorch's kernel" if best == PLAIN else best
    require(best == kernel, f"it measured {seconds[kernel] / seconds[best]:.2f} times the time of {rival} {where}")


def recorded(make_runners: Callable[[], Runners], *key: object) -> dict[str, float]:
    """The first process to ask measures. Others, such as the ranks of one job, read its figures."""
    entry = cached_file("timings", digest(torch.__version__, key), lambda: json.dumps(measure(make_runners())).encode())
    return json.loads(entry.read_bytes())


@torch.no_grad()
def measure(runners: Runners) -> dict[str, float]:
    """The best time of each runner that runs, and agrees with PyTorch."""
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        expected = runners[PLAIN]()
        seconds = {name: float("inf") for name, run in runners.items() if name == PLAIN or _agrees(run, expected)}
        deadline = time.perf_counter() + _SECONDS
        for finished in range(_MAX_ROUNDS):
            if finished >= _MIN_ROUNDS and time.perf_counter() > deadline:
                break
            for name in [name for name in seconds if finished < 2 or seconds[name] < _HOPELESS * min(seconds.values())]:
                seconds[name] = min(seconds[name], seconds_of(runners[name], expected.device))
    return seconds


def _agrees(run: Callable[[], Tensor], expected: Tensor) -> bool:
    tolerance = max(4 * torch.finfo(expected.dtype).eps, 1e-5) * expected.float().norm()
    try:
        return bool((run() - expected).float().norm() <= tolerance)
    except torch.OutOfMemoryError:  # says nothing about the kernel, so it must not be cached
        raise
    except Exception:  # a package may be built for another GPU or another torch
        return False
