"""Times variants of one computation in interleaved rounds, so that a noisy machine slows them all alike."""

import ctypes
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from rewriter._torch.operators import onednn_linear, onednn_takes

Run = Callable[[], Any]
_MATMUL_SIZES = (768, 1536, 3072, 8192)
_LONG_ENOUGH = 0.1  # seconds for one matmul, after which a larger one is no faster


def device_of(values: Iterable[Any]) -> torch.device:
    """An accelerator wins over the CPU, since a model on one may still be handed CPU scalars."""
    devices = (x.device for x in values if isinstance(x, torch.Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def seconds_of(run: Run, device: torch.device) -> float:
    module = torch.get_device_module(device)
    synchronize = partial(module.synchronize, device) if device.index else module.synchronize
    synchronize()
    start = time.perf_counter()
    run()
    synchronize()
    return time.perf_counter() - start


@dataclass
class Timing:
    times: list[float] = field(default_factory=list)
    working_bytes: int | None = None  # the most that one call added to what was in use before it, if that is known

    @property
    def median(self) -> float:
        return statistics.median(self.times)


def interleave(
    runs: Mapping[str, Run],
    device: torch.device,
    rounds: int,
    around: Callable[[str], AbstractContextManager[Any]] = nullcontext,
) -> dict[str, Timing]:
    """`runs` must be warmed up. Each round starts with another of them. `around(name)` holds each, and is not timed."""
    timings, names = {name: Timing() for name in runs}, list(runs)
    for index in range(rounds):
        for name in names[index % len(names) :] + names[: index % len(names)]:
            with around(name), _noting_memory(device, timings[name]):
                timings[name].times.append(seconds_of(runs[name], device))
    return timings


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of PyTorch's linear on large matrices, in `dtype` or in fp32, whichever is faster.

    On a CPU without bf16 instructions the bf16 figure alone would be far too easy to beat.
    """
    linears: list[tuple[Callable[..., Any], torch.dtype]] = [(F.linear, kind) for kind in {dtype, torch.float32}]
    if device.type == "cpu" and onednn_takes(torch.float32):
        linears.append((partial(onednn_linear, bias=None, gelu=False), torch.float32))
    rates = []
    for linear, kind in linears:
        for size in _MATMUL_SIZES:
            x = torch.randn(size, size, generator=torch.Generator(), device="cpu").to(device, kind)
            seconds = statistics.median(seconds_of(partial(linear, x, x), device) for _ in range(3))
            rates.append(2 * size**3 / seconds)
            if seconds > _LONG_ENOUGH:
                break
    return max(rates)


@contextmanager
def _noting_memory(device: torch.device, timing: Timing) -> Iterator[None]:
    added = None
    with suppress(OSError, AttributeError):  # not every system and device keeps a peak that can be reset
        added = _watch_resident_memory() if device.type == "cpu" else _watch_allocator(device)
    yield
    if added:
        timing.working_bytes = max(timing.working_bytes or 0, added())


def _watch_allocator(device: torch.device) -> Callable[[], int]:
    allocator = torch.get_device_module(device)
    allocator.reset_peak_memory_stats(device)
    before = allocator.memory_allocated(device)
    return lambda: allocator.max_memory_allocated(device) - before


def _watch_resident_memory() -> Callable[[], int]:
    """It also counts the libraries' own buffers. This needs Linux."""

    def resident(name: str) -> int:
        return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    with Path("/proc/self/clear_refs").open("w") as peak:
        ctypes.CDLL(None).malloc_trim(0)
        peak.write("5")
    before = resident("VmRSS")
    return lambda: resident("VmHWM") - before


def processor_name(device: torch.device) -> str:
    if device.type != "cpu":
        return getattr(torch.get_device_module(device), "get_device_name", lambda: device.type)()
    name = torch.cpu.get_capabilities()["cpu_name"] if hasattr(torch.cpu, "get_capabilities") else platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def hardware(device: torch.device) -> str:
    threads = f", {torch.get_num_threads()} threads" * (device.type == "cpu")
    return f"{processor_name(device)}{threads}, torch {torch.__version__}"
