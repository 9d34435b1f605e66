"""Turns an attention operator's mask arguments into the positions that it drops."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .limits import require, require_shape

DEFAULT_MASK, ALL_MASK, TOP_LEFT_CAUSAL, BOTTOM_RIGHT_CAUSAL = range(4)
_COMPRESSED_SHAPE = (2048, 2048)


@dataclass(frozen=True)
class Sparsity:
    """`sparse_mode`, and how many tokens before and after its own a query may see in the default mode."""

    mode: int
    before: int
    after: int

    @property
    def is_causal(self) -> bool:
        return self.mode in (TOP_LEFT_CAUSAL, BOTTOM_RIGHT_CAUSAL)

    def dropped(self, mask: Tensor, query_length: int, key_length: int) -> Tensor:
        """True where a query ignores a key. Outside the causal modes, the caller checks the mask's shape."""
        if self.mode > BOTTOM_RIGHT_CAUSAL:
            raise NotImplementedError(f"sparse_mode {self.mode} is not simulated")
        lead = torch.arange(key_length) - torch.arange(query_length)[:, None]
        if self.is_causal:
            _check_compressed(mask)
            return lead > (key_length - query_length if self.mode == BOTTOM_RIGHT_CAUSAL else 0)
        if self.mode == DEFAULT_MASK:
            # The device skips whole tiles outside the window, so a mask that disagrees gives wrong numbers.
            in_window = (-self.before <= lead) & (lead <= self.after)
            require((mask.bool() | in_window).all(), "the mask keeps positions outside the token window")
        return mask.bool()


def has_wholly_masked_row(dropped: Tensor) -> bool:
    return bool(dropped.all(-1).any())


def _check_compressed(mask: Tensor) -> None:
    require_shape("a causal mode's mask", mask, _COMPRESSED_SHAPE)
    require(
        torch.equal(mask.bool(), torch.ones(_COMPRESSED_SHAPE, dtype=torch.bool).triu(1)),
        "a causal mode's mask must be true (dropped) exactly above the diagonal",
    )
