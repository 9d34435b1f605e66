"""What a calibration has measured and chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RequestResult:
    error: float  # of its final output, against the pipeline as written
    psnr: float | None  # in dB; None unless it returns pictures, and they differ
    calls: int  # of the denoisers, if any steps are skipped
    forecast: int  # of those


@dataclass(frozen=True)
class Point:
    """One setting, with its worst error and its speed-up over the lossless path."""

    name: str
    error: float | None  # None for a technique that has no setting within the budget
    speed_up: float | None
    remark: str = ""


@dataclass(frozen=True)
class Calibration:
    max_error: float
    target: float  # what the requests had to meet, which leaves room for others
    requests: Sequence[RequestResult]
    speed_up: float  # over the lossless path
    speed_up_over_original: float
    techniques: Sequence[Point]  # the best setting of each by itself, and of both
    trials: Sequence[Point]
    runs: int  # of single requests
    most_runs: int
    computed_calls: int = 0  # of the denoisers, since the choice was made or loaded
    forecast_calls: int = 0

    @property
    def error(self) -> float:
        return max(request.error for request in self.requests)

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Calibration":
        kinds = {"requests": RequestResult, "techniques": Point, "trials": Point}
        return cls(**{**stored, **{name: [kind(**x) for x in stored[name]] for name, kind in kinds.items()}})
