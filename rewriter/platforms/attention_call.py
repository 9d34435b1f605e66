"""The arguments of `ops.attention`, for its kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from rewriter.ir.nodes import same_size


class AttentionCall(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    scale: float | None
    causal: bool
    heads_first: bool

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    def heads(self, x: Tensor) -> int:
        return x.size(1 if self.heads_first else 2)

    def tokens(self, x: Tensor) -> int:
        return x.size(2 if self.heads_first else 1)

    def swapped(self, x: Tensor) -> Tensor:
        """`x`, taken from this call's layout to heads first, or back."""
        return x if self.heads_first else x.transpose(1, 2)

    @property
    def is_padding(self) -> bool:
        """Whether the mask keeps the same keys for every head and query."""
        is_bool = self.mask is not None and self.mask.dtype == torch.bool
        return is_bool and all(same_size(size, 1) for size in self.mask.shape[-3:-1])  # type: ignore[union-attr]

    def kept_keys(self) -> Tensor:
        """A padding mask, as it broadcasts to `[batch, keys]`."""
        assert self.mask is not None
        return self.mask.reshape(self.mask.size(0) if self.mask.dim() == 4 else 1, self.mask.size(-1))

    @property
    def factor(self) -> float:
        return int(self.query.size(-1)) ** -0.5 if self.scale is None else self.scale
