"""Timings on the CPU, and what all its kernels require."""

import math
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from rewriter.engine.nodes import dtype_name
from rewriter.engine.refusal import require
from rewriter.measure.tuner import Runners, recorded
from rewriter.platforms.cpu import toolchain
from rewriter.torch_internals.tensors import is_ordinary

_DISTINCT = 100_003  # random numbers in a sample; drawing millions would take longer than the timing


def require_cpu_floats(*tensors: Tensor | None) -> None:
    given = [x for x in tensors if x is not None]
    require(all(map(is_ordinary, given)), "it takes no sparse tensors and no tensor subclasses")
    require(all(x.device.type in ("cpu", "meta") for x in given), "the tensors are not on the CPU")
    require(len({x.dtype for x in given}) == 1, "the tensors have different dtypes")
    require(given[0].dtype in toolchain.ELEMENTS, f"it takes no {dtype_name(given[0].dtype)}")


def sample(*shape: int, dtype: torch.dtype) -> Tensor:
    numbers = torch.randn(_DISTINCT, generator=torch.Generator().manual_seed(sum(shape)), device="cpu").to(dtype)
    return numbers.repeat(math.prod(shape) // _DISTINCT + 1)[: math.prod(shape)].view(shape)


def timings(make_runners: Callable[..., Runners], dtype: torch.dtype, *case: int) -> dict[str, float]:
    return _results(make_runners, (dtype, *case), torch.get_num_threads(), toolchain.kernels(dtype).available)


@cache
def _results(make_runners: Callable[..., Runners], case: tuple[object, ...], *machine: object) -> dict[str, float]:
    flags = toolchain.INSTRUCTION_SETS.get(toolchain.instruction_set() or "", [])
    key = make_runners.__module__, case, machine, _processor(), toolchain.build_key(flags)
    return recorded(lambda: make_runners(*case), "cpu", key)


def _processor() -> list[str]:
    """Machines with different CPUs may share a home folder."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return sorted({line for line in lines if line.startswith(("model", "cpu family", "flags", "CPU part"))})
