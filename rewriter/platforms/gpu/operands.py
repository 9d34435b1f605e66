"""What all the GPU's kernels require."""

import torch
from torch import Tensor

from rewriter._torch.tensors import is_ordinary
from rewriter.ir.refusal import require


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_available()


def require_on_gpu(*tensors: Tensor) -> None:
    require(all(is_gpu(x.device) for x in tensors), "the tensors are not on a GPU")
    require(all(map(is_ordinary, tensors)), "it takes no sparse tensors and no tensor subclasses")
    require(len({x.dtype for x in tensors}) == 1, "the tensors have different dtypes")
    if tensors[0].dtype == torch.bfloat16:
        require_capability(tensors[0].device, (8, 0), " for bfloat16")


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def require_capability(device: torch.device, least: tuple[int, int], purpose: str = "") -> None:
    """ROCm numbers its GPUs otherwise, and its libraries answer for themselves."""
    is_enough = torch.version.hip or capability(device) >= least
    require(is_enough, f"it needs compute capability {least[0]}.{least[1]}{purpose}")
