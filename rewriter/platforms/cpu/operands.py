"""What all the CPU's kernels require."""

import torch
from torch import Tensor

from rewriter._torch.tensors import is_ordinary
from rewriter.ir.nodes import dtype_name
from rewriter.ir.refusal import require
from rewriter.platforms.cpu import native, toolchain


def require_library(dtype: torch.dtype, on_tiles: bool) -> None:
    """For the kernels in floating point."""
    require(not on_tiles or dtype == torch.bfloat16, "it takes only bfloat16")
    native.library(dtype, on_tiles)


def require_cpu_floats(*tensors: Tensor | None) -> None:
    given = [x for x in tensors if x is not None]
    require(all(map(is_ordinary, given)), "it takes no sparse tensors and no tensor subclasses")
    require(all(x.device.type in ("cpu", "meta") for x in given), "the tensors are not on the CPU")
    require(len({x.dtype for x in given}) == 1, "the tensors have different dtypes")
    require(given[0].dtype in toolchain.ELEMENTS, f"it takes no {dtype_name(given[0].dtype)}")
