"""The vocabulary in which kernels state the vendor's documented limits."""

import torch
from torch import Tensor

from .. import CHIP


class ContractError(RuntimeError):
    """A call lies outside what the vendor documents for the simulated chip."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise ContractError(message)


def require_float(x: Tensor) -> None:
    require(x.dtype in (torch.float16, torch.bfloat16, torch.float32), f"{x.dtype} is not supported")
    require(CHIP != "duo" or x.dtype != torch.bfloat16, "this chip has no bfloat16")


def require_between(what: str, value: int, lowest: int, highest: int) -> None:
    require(lowest <= value <= highest, f"{what} must be {lowest} to {highest}, not {value}")


def require_dtype(what: str, x: Tensor, *allowed: torch.dtype) -> None:
    require(x.dtype in allowed, f"{what} must have a dtype in {allowed}, not {x.dtype}")


def require_shape(what: str, x: Tensor, *allowed: tuple[int, ...]) -> None:
    shapes = [list(shape) for shape in allowed]
    require(list(x.shape) in shapes, f"{what} must have a shape in {shapes}, not {list(x.shape)}")


def require_not_empty(x: Tensor) -> None:
    require(x.numel() > 0, "the input must not be empty")
