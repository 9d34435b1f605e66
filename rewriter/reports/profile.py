"""What `profile` found: the gain, where it comes from, and where the time goes now."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import RenderableType

from rewriter.plan.fallback import Fallback
from rewriter.reports.report import as_data
from rewriter.reports.summary import fallbacks
from rewriter.reports.table import as_text, grid, paragraph

OTHER = "other"  # in an op's place: the rest of the graphs
OUTSIDE = "outside"  # and the rest of the call: code between the graphs, and the way into them
_CLEARLY, _NOTICEABLE = 1.1, 0.01  # a loss counts from this ratio, and from this share of the whole


@dataclass(frozen=True)
class OpTime:
    op: str
    seconds: float
    seconds_before: float
    flops: int
    kernels: Sequence[str]


@dataclass(frozen=True, repr=False)
class Profile:
    hardware: str
    times: Mapping[str, Sequence[float]]  # of each round, for "original", "optimized" and any peer
    peak_bytes: Mapping[str, int | None]  # what a call adds to the memory in use; None where that cannot be seen
    ops: Sequence[OpTime]
    matmul_rate: float  # FLOP/s
    fallbacks: Sequence[Fallback]

    @property
    def seconds(self) -> dict[str, float]:
        return {name: statistics.median(times) for name, times in self.times.items()}

    @property
    def slower(self) -> list[str]:
        """The ops that clearly take longer than before."""
        least = _NOTICEABLE * sum(op.seconds for op in self.ops)
        ops = (op for op in self.ops if op.op != OUTSIDE)  # which is a remainder, and so holds all the noise
        return [op.op for op in ops if op.seconds > max(_CLEARLY * op.seconds_before, op.seconds_before + least)]

    def to_dict(self) -> dict[str, Any]:
        return {"version": 1, "seconds": self.seconds, "slower": self.slower, **as_data(self)}

    def to_svg(self) -> str:
        from rewriter.reports.page import render

        return render("profile.svg.jinja", profile=self, headlines=list(self._headlines()), duration=_duration)

    def parts(self) -> Iterator[RenderableType]:
        yield from map(paragraph, self._headlines())
        calls = [
            [name, _duration(self.seconds[name]), f"{_duration(min(times))} to {_duration(max(times))}", _size(peak)]
            for (name, times), peak in zip(self.times.items(), self.peak_bytes.values(), strict=True)
        ]
        yield from grid(f"One call, over {len(self.times['original'])} rounds", ["", "median", "range", "peak"], calls)
        total = sum(op.seconds for op in self.ops) or 1
        ops = [
            [
                op.op,
                _duration(op.seconds_before),
                _duration(op.seconds),
                f"{op.seconds / total:.0%}",
                self._rate(op),
                ", ".join(op.kernels),
            ]
            for op in self.ops
        ]
        yield from grid("Ops", ["op", "before", "after", "share", "GFLOP/s", "kernels"], ops)
        yield ""
        yield paragraph(f"This machine multiplies large matrices at {self.matmul_rate / 1e9:,.0f} GFLOP/s.")
        if self.slower:
            yield paragraph(f"Slower than before: {', '.join(self.slower)}.")
        yield from fallbacks("Fallbacks", self.fallbacks)

    def _headlines(self) -> Iterator[str]:
        ours = self.times["optimized"]
        for name, theirs in self.times.items():
            if name != "optimized":
                rival = "the original" if name == "original" else "torch.compile"
                is_clear = len(ours) > 1 and (max(ours) < min(theirs) or max(theirs) < min(ours))
                doubt = "" if is_clear else ", within the noise"
                yield f"It runs {self.seconds[name] / self.seconds['optimized']:.2f} times as fast as {rival}{doubt}."
        yield f"Measured on {self.hardware}."

    def _rate(self, op: OpTime) -> str:
        rate = op.flops / op.seconds if op.seconds else 0
        return f"{rate / 1e9:,.1f} ({rate / self.matmul_rate:.0%})" if rate else ""

    def __repr__(self) -> str:
        return as_text(self.parts())


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def _size(count: int | None) -> str:
    return "unknown" if count is None else f"{count / 1e6:,.0f} MB"
