"""What a machine is called, how fast it multiplies matrices, and how much memory a call takes on it."""

import ctypes
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from rewriter._torch.operators import onednn_linear, onednn_takes
from rewriter.timing.race import race

MATMUL_SIZES = (768, 1536, 3072, 8192)
_LONG_ENOUGH = 0.1  # seconds for one matmul, after which a larger one is no faster


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of PyTorch's linear on large matrices, in `dtype` or in fp32, whichever is faster.

    On a CPU without bf16 instructions the bf16 figure alone would be far too easy to beat.
    """
    linears: list[tuple[Callable[..., Any], torch.dtype]] = [(F.linear, kind) for kind in {dtype, torch.float32}]
    if device.type == "cpu" and onednn_takes(torch.float32):
        linears.append((partial(onednn_linear, bias=None, gelu=False), torch.float32))
    rates = []
    for linear, kind in linears:
        for size in MATMUL_SIZES:
            x = torch.randn(size, size, generator=torch.Generator(), device="cpu").to(device, kind)
            seconds = race({"matmul": partial(linear, x, x)}, device, 3).medians["matmul"]
            rates.append(2 * size**3 / seconds)
            if seconds > _LONG_ENOUGH:
                break
    return max(rates)


@contextmanager
def noting_memory(device: torch.device, peaks: dict[str, int], name: str) -> Iterator[None]:
    """Keeps in `peaks[name]` the most that a call has added to the memory in use, where that can be seen."""
    added = None
    with suppress(OSError, AttributeError):  # not every system and device keeps a peak that can be reset
        added = _watch_resident_memory() if device.type == "cpu" else _watch_allocator(device)
    yield
    if added:
        peaks[name] = max(peaks.get(name, 0), added())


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
    threads = f", {torch.get_num_threads()} threads" if device.type == "cpu" else ""
    return f"{processor_name(device)}{threads}, torch {torch.__version__}"
