"""The entries of a report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Site:
    op: str
    module: str
    source: str
    kernel: str
    declined: Mapping[str, str]
    approximation: str  # how the kernel differs from the op, if the user asked for one that does
    component: str = ""  # of a pipeline; `module` is a path within it
    seconds: Mapping[str, float] = field(default_factory=dict)  # of each kernel that was timed, and of the plain form
    passed_over: Sequence[str] = ()  # kernels and fusions that could have run it, and were left out for speed alone


@dataclass(frozen=True)
class NearMiss:
    op: str
    module: str
    source: str
    reason: str
    component: str = ""


@dataclass(frozen=True)
class Note:
    module: str
    kind: str
    reason: str
    component: str = ""


@dataclass(frozen=True)
class Compile:
    module: str
    origin: str  # "compiled", "shared", "cache" or "file"
    seconds: float
    cause: str
    not_stored: str
    component: str = ""


@dataclass(frozen=True)
class Component:
    name: str
    kind: str  # its class
    is_optimized: bool
    counts: Mapping[str, int]
    remark: str  # what was done, or how to ask for it
