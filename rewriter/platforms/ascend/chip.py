"""The chip that kernels are chosen for, and the conditions that they all share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rewriter._torch.tensors import is_ordinary
from rewriter.ir.nodes import dtype_name, same_size
from rewriter.ir.refusal import Missing, Refusal, require
from rewriter.platforms.ascend import vendor
from rewriter.platforms.ascend.backends import ACL_GRAPHS, TORCHAIR
from rewriter.platforms.ascend.limits import ALIASES, CHIPS, UNKNOWN, Limits
from rewriter.platforms.platform import Capability, Target

_ASSUMED = "a2"


@dataclass(frozen=True)
class Chip:
    name: str | None  # a key of CHIPS
    backend: str
    on_paper: bool  # a preview of another machine: every package is taken to be there, and none is called

    @classmethod
    def of(cls, target: Target) -> "Chip":
        if target.chip:
            return cls(ALIASES.get(target.chip, target.chip), target.backend, target.preview)
        if vendor.chip().available:
            return cls(vendor.chip().detail, target.backend, False)
        return cls(_ASSUMED if target.preview else None, target.backend, target.preview)

    @property
    def limits(self) -> Limits:
        return CHIPS.get(self.name or "", UNKNOWN)

    @property
    def replays(self) -> bool:
        """Whether the backend may record a graph once, so that no kernel may read a tensor on the host."""
        return self.backend in (*TORCHAIR, *ACL_GRAPHS, "custom")

    def __str__(self) -> str:
        return f"the {self.limits.title}"

    def require_floats(self, *tensors: Tensor | None) -> None:
        if self.name is None:
            raise Refusal(vendor.chip().detail)
        for x in filter(torch.is_tensor, tensors):
            require(is_ordinary(x), "it takes no sparse tensors and no tensor subclasses")
            require(x.dtype in (torch.float16, torch.bfloat16, torch.float32), f"it takes no {dtype_name(x.dtype)}")
            require(x.dtype in self.limits.dtypes, f"{self} has no {dtype_name(x.dtype)}")
            require(not any(same_size(size, 0) for size in x.shape), "it takes no empty tensors")

    def require_package(self, probe: Callable[[], Capability]) -> None:
        if not self.on_paper and not probe().available:
            raise Missing(probe().detail)

    def require_operator(self, name: str) -> None:
        require(name not in self.limits.lacks, f"{self} does not have this operator")
        self.require_package(partial(vendor.operator, name))

    def require_rank(self, x: Tensor, least: int = 0) -> None:
        require(least <= x.dim() <= self.limits.rank, f"it takes tensors of rank {least} to {self.limits.rank}")

    def require_convertible(self, **_: object) -> None:
        require(self.backend not in TORCHAIR, "TorchAir cannot convert mindiesd's operators")


def widest(*tensors: Tensor | None) -> torch.dtype:
    """The one dtype for a vendor's call. Widening keeps the accuracy that the model asked for."""
    dtypes = {x.dtype for x in tensors if x is not None}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32
