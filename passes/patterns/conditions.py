"""Conditions that several rules share."""

from torch import Tensor

from rewriter.extend import broadcasts_to, require, same_size


def require_per_channel(what: str, tensor: Tensor, x: Tensor) -> None:
    """One value for each channel of x; along the other axes it may vary or broadcast."""
    require(tensor.is_floating_point(), f"{what} is not a real floating-point tensor")
    require(broadcasts_to(tensor, x), f"{what} broadcasts the input to a larger shape")
    require(
        tensor.dim() > 0 and same_size(tensor.size(-1), x.size(-1)),
        f"{what} does not run along the last axis",
    )
