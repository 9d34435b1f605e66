"""The arguments of `ops.attention`, for its kernels."""

from typing import NamedTuple

from torch import Tensor


class AttentionCall(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    given_scale: float | None
    causal: bool
    heads_first: bool

    def heads(self, x: Tensor) -> int:
        return x.size(1 if self.heads_first else 2)

    def tokens(self, x: Tensor) -> int:
        return x.size(2 if self.heads_first else 1)

    def swapped(self, x: Tensor) -> Tensor:
        """From this call's layout to heads first, or back."""
        return x if self.heads_first else x.transpose(1, 2)

    @property
    def scale(self) -> float:
        return int(self.query.size(-1)) ** -0.5 if self.given_scale is None else self.given_scale
