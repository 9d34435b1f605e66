"""How many calls of a model's regions have run optimized, and why the others have not."""

from dataclasses import dataclass, field

from rewriter.plan.fallback import Kind


@dataclass(frozen=True)
class Cause:
    kind: Kind
    reason: str  # as the first such call gave it
    count: int
    component: str = ""


@dataclass(frozen=True)
class Calls:
    """Since `optimize` or `load`. The regions that hold no match are left out."""

    optimized: int = 0
    as_written: int = 0
    causes: list[Cause] = field(default_factory=list)  # their counts add up to `as_written`

    def __add__(self, other: "Calls") -> "Calls":
        return Calls(self.optimized + other.optimized, self.as_written + other.as_written, self.causes + other.causes)
