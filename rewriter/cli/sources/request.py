"""What the user asks of the call that is made up for a diffusers model."""

import re
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from rewriter.errors import RewriteError

if TYPE_CHECKING:
    import torch

_LEAST_PIXELS = 16  # the side of one token in most models
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


@dataclass(frozen=True)
class Request:
    """The size options. None stands for the model's default."""

    size: str | None = None
    dtype: "str | torch.dtype | None" = None
    batch: int | None = None
    frames: int | None = None
    padded: bool = False

    def flags(self) -> dict[str, bool]:
        """Whether each option was given, by its flag."""
        return {f"--{name}": value is not None and value is not False for name, value in asdict(self).items()}

    def check(self) -> None:
        self.pixels()
        self.dtype_name()
        for flag, count in [("--batch", self.batch), ("--frames", self.frames)]:
            if count is not None and (type(count) is not int or count < 1):
                raise RewriteError(f"{flag} takes a whole number, 1 or more, not {count!r}")

    def pixels(self) -> tuple[int, int] | None:
        """The width and the height."""
        if not self.size:
            return None
        found = re.fullmatch(r"(\d+)[xX](\d+)", str(self.size))
        if not found or min(map(int, found.groups())) < _LEAST_PIXELS:
            raise RewriteError(f"--size takes WIDTHxHEIGHT, each {_LEAST_PIXELS} pixels or more, not {self.size!r}")
        return int(found[1]), int(found[2])

    def dtype_name(self) -> str:
        """The dtype as torch spells it."""
        given = str(self.dtype or "bf16").lower().removeprefix("torch.")
        if (name := _DTYPES.get(given, given)) not in _DTYPES.values():
            raise RewriteError(f"--dtype takes {', '.join(_DTYPES)}, not {self.dtype!r}")
        return name
