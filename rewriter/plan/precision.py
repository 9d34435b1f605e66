"""How much error is allowed, and the precision of each linear as it was measured and chosen."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

ALLOWED_RATIO = 1.5  # of a rewrite's error to the original's
FLOOR = 1e-5  # fp32 sums in another order differ by this much, however exact the original happened to be
INT8, FP8 = PRECISIONS = ("int8", "fp8")


@dataclass(frozen=True)
class LinearPrecision(Mapping[str, Any]):
    """It can be read by attribute, or by key as its JSON is."""

    module: str
    dtype: str  # "int8", "fp8", or the dtype that it stays in
    error: float | None = None  # of its own result in 8 bits, relative; None if it was not measured
    reason: str = ""  # why it stays
    rotated: bool = False
    kernel: str = ""
    declined: dict[str, str] = field(default_factory=dict)
    flops: int = 0  # of the call on which it was measured
    effect: float | None = None  # of its error on its block's result; measured only if a budget is tight
    copy_bytes: int = 0  # of the copies of its weight that the device holds
    host_bytes: int = 0  # of its weight, if that was moved to the host
    component: str = ""

    @property
    def is_eight_bit(self) -> bool:
        return self.dtype in PRECISIONS

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


@dataclass(frozen=True)
class Budget:
    """How the choice for a single model was made."""

    max_error: float
    error: float | None  # None until then, or if nothing fits
    checks: int
    extra_passes: int
    component: str = ""
