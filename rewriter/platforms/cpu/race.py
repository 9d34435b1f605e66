"""Chooses among kernels by a short measurement, which is cached, so that no machine gets slower."""

import json
import time
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from rewriter.cache import cached_file, digest
from rewriter.engine.kernel import PLAIN
from rewriter.engine.nodes import dtype_name
from rewriter.engine.refusal import require
from rewriter.platforms.cpu import toolchain
from rewriter.torch_internals import is_ordinary

Runners = Mapping[str, Callable[[], Tensor]]  # by kernel; PLAIN is PyTorch's own
_MIN_ROUNDS, _MAX_ROUNDS, _SECONDS = 3, 15, 0.3
_MARGIN = 1.05  # a closer race is noise, and goes to PyTorch


def require_cpu_floats(*tensors: Tensor | None) -> None:
    given = [x for x in tensors if x is not None]
    require(all(map(is_ordinary, given)), "it takes no sparse tensors and no tensor subclasses")
    require(all(x.device.type in ("cpu", "meta") for x in given), "the tensors are not on the CPU")
    require(len({x.dtype for x in given}) == 1, "the tensors have different dtypes")
    require(given[0].dtype in toolchain.ELEMENTS, f"it takes no {dtype_name(given[0].dtype)}")


def sample(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), device="cpu").to(dtype)


def require_winner(kernel: str, make_runners: Callable[..., Runners], dtype: torch.dtype, *case: int) -> None:
    seconds = _results(make_runners, (dtype, *case), torch.get_num_threads(), toolchain.kernels(dtype).available)
    require(kernel in seconds, "its result differs from PyTorch's on this CPU")
    winner = min(seconds, key=lambda name: seconds[name] / (_MARGIN if name == PLAIN else 1))
    rival = "PyTorch's kernel" if winner == PLAIN else winner
    ratio = seconds[kernel] / seconds[winner]
    require(winner == kernel, f"it measured {ratio:.2f} times the time of {rival} on this CPU")


@cache
def _results(make_runners: Callable[..., Runners], case: tuple[object, ...], *machine: object) -> dict[str, float]:
    flags = toolchain.INSTRUCTION_SETS.get(toolchain.instruction_set() or "", [])
    key = digest(make_runners.__module__, case, machine, _processor(), torch.__version__, toolchain.build_key(flags))
    return json.loads(cached_file("race", key, lambda: json.dumps(measure(make_runners(*case))).encode()).read_bytes())


def measure(runners: Runners) -> dict[str, float]:
    """The best time of each runner that agrees with PyTorch."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        expected = runners[PLAIN]()
        tolerance = max(4 * torch.finfo(expected.dtype).eps, 1e-5) * expected.float().norm()
        seconds = {
            name: float("inf") for name, run in runners.items() if (run() - expected).float().norm() <= tolerance
        }
        deadline = time.perf_counter() + _SECONDS
        for finished in range(_MAX_ROUNDS):
            if finished >= _MIN_ROUNDS and time.perf_counter() > deadline:
                break
            for name in seconds:
                start = time.perf_counter()
                runners[name]()
                seconds[name] = min(seconds[name], time.perf_counter() - start)
    return seconds


def _processor() -> list[str]:
    """Machines with different CPUs may share a home folder."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return sorted({line for line in lines if line.startswith(("model", "cpu family", "flags", "CPU part"))})
