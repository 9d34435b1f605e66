"""Times variants of one model in interleaved rounds, so that a noisy machine slows them all alike."""

import copy
import ctypes
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

import rewriter

Run = Callable[[], Any]
BASELINES = ("eager", "compile", "freezing")


def twin(model: nn.Module) -> nn.Module:
    """A copy that shares the weights."""
    return copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})


def variant(name: str, model: nn.Module, **options: Any) -> Callable[..., Any]:
    if name == "eager":
        return model
    if name == "rewriter":
        return rewriter.optimize(twin(model), strict=True, **options)
    if name == "compile":
        return torch.compile(twin(model))
    compiled = torch.compile(twin(model), options={"freezing": True})

    def frozen(*args: Any, **kwargs: Any) -> Any:
        # Dynamo must see the setting too, or it makes the weights inputs and nothing is left to freeze.
        with torch._inductor.config.patch(freezing=True):
            return compiled(*args, **kwargs)

    return frozen


def seconds(run: Run, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    run()
    synchronize()
    return time.perf_counter() - start


@dataclass
class Result:
    times: list[float] = field(default_factory=list)
    working_bytes: int = 0  # the most that one call added to what was in use before it

    @property
    def median(self) -> float:
        return statistics.median(self.times)


def interleave(
    runs: dict[str, Run], device: torch.device, rounds: int, after_each: Run = lambda: None
) -> dict[str, Result]:
    """`runs` must be warmed up. Each round starts with another of them."""
    results = {name: Result() for name in runs}
    names = list(runs)
    for index in range(rounds):
        for name in names[index % len(names) :] + names[: index % len(names)]:
            with _peak_memory(device, results[name]):
                results[name].times.append(seconds(runs[name], device))
            print(f"round {index + 1}: {name} {results[name].times[-1]:.3f} s", file=sys.stderr)
            after_each()
    return results


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of PyTorch's linear on large matrices, in `dtype` or in fp32, whichever is faster.

    On a CPU without bf16 instructions the bf16 figure alone would be far too easy to beat.
    """
    size = 3072 if device.type == "cpu" else 8192
    rates = []
    for candidate in {dtype, torch.float32}:
        x = torch.randn(size, size, device=device).to(candidate)
        linears = [lambda x=x: nn.functional.linear(x, x)]
        if device.type == "cpu" and candidate == torch.float32 and torch.backends.mkldnn.is_available():
            linears.append(lambda x=x: torch.ops.mkldnn._linear_pointwise(x, x, None, "none", [], ""))
        for linear in linears:
            first = seconds(linear, device)
            repeats = [seconds(linear, device) for _ in range(min(5, int(1 / first)))]
            rates.append(2 * size**3 / statistics.median(repeats or [first]))
    return max(rates)


@contextmanager
def _peak_memory(device: torch.device, result: Result) -> Iterator[None]:
    """On the CPU it is resident memory, which also counts the libraries' own buffers. That needs Linux."""
    if device.type != "cpu":
        memory = torch.accelerator
        memory.reset_peak_memory_stats()
        before = memory.memory_allocated()
        yield
        added = memory.max_memory_allocated() - before
    elif sys.platform == "linux":
        with suppress(AttributeError):  # glibc only
            ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident("VmRSS")
        yield
        added = _resident("VmHWM") - before
    else:
        yield
        added = 0
    result.working_bytes = max(result.working_bytes, added)


def _resident(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def hardware(device: torch.device) -> str:
    if device.type != "cpu":
        name = getattr(torch.get_device_module(device), "get_device_name", lambda: device.type)()
        return f"{name}, torch {torch.__version__}"
    name = torch.cpu.get_capabilities()["cpu_name"] if hasattr(torch.cpu, "get_capabilities") else platform.machine()
    features = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({features}), {torch.get_num_threads()} threads, torch {torch.__version__}"
