"""Timings on the GPU, and what all its kernels require."""

from collections.abc import Callable, Hashable
from functools import cache, partial

import torch
from torch import SymInt, Tensor

from rewriter.engine.refusal import require
from rewriter.measure.tuner import Runners, recorded
from rewriter.platforms.gpu import libraries
from rewriter.torch_internals.tensors import is_ordinary, size_hint

_LARGEST = 4096  # larger calls rank the kernels alike


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_available()


def require_on_gpu(*tensors: Tensor) -> None:
    require(all(is_gpu(x.device) for x in tensors), "the tensors are not on a GPU")
    require(all(map(is_ordinary, tensors)), "it takes no sparse tensors and no tensor subclasses")
    require(len({x.dtype for x in tensors}) == 1, "the tensors have different dtypes")


def size_class(size: int | SymInt) -> int:
    """The power of two below a size as it was first called. A guard would recompile for another length."""
    return min(1 << ((size_hint(size) or _LARGEST).bit_length() - 1), _LARGEST)


def sample(*shape: int, dtype: torch.dtype, device: torch.device, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device, dtype=dtype)


@cache
def timings(make_runners: Callable[..., Runners], device: torch.device, case: Hashable) -> dict[str, float]:
    machine = torch.cuda.get_device_name(device), torch.backends.cudnn.version(), libraries.installed()
    return recorded(partial(make_runners, device, case), make_runners.__module__, case, machine)
