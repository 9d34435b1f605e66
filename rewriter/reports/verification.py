"""What `verify` found. Every error is relative, against the original code in higher precision."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import RenderableType

from rewriter.plan.fallback import Fallback
from rewriter.plan.precision import ALLOWED_RATIO, FLOOR, LinearPrecision
from rewriter.reports.report import as_data
from rewriter.reports.summary import fallbacks, precision
from rewriter.reports.table import as_text, grid, paragraph, short


@dataclass(frozen=True)
class SiteCheck:
    op: str
    module: str
    source: str
    kernel: str
    original_error: float
    rule_error: float
    kernel_error: float
    ok: bool


@dataclass(frozen=True)
class GraphCheck:
    module: str
    backend: str
    original_error: float
    lowered_error: float
    backend_error: float
    ok: bool


@dataclass(frozen=True)
class Fault:
    blame: str  # "pass", "rule", "kernel", "backend", "precision", or "accumulation" if only the whole model is wrong
    name: str
    op: str
    module: str
    source: str
    original_error: float
    error: float
    option: str  # the argument of `optimize` that turns it off, if there is one

    def __str__(self) -> str:
        errors = f"an error of {self.error:.2e}, where the original has {self.original_error:.2e}"
        if self.blame == "precision":
            return f"In 8 bits the output has an error of {self.error:.2e}, where {self.original_error:g} is allowed."
        if self.blame == "accumulation":
            advice = self.option and f" Try {self.option}."
            return f"No single site or graph is at fault, but together they give {errors}.{advice}"
        where = " ".join(filter(None, [self.op, "in", self.module or "the model", self.source and f"({self.source})"]))
        flag = "--backend eager" if self.blame == "backend" else f"--disable {self.name.rpartition(' ')[2]}"
        advice = f"Turn it off with {self.option}, or {flag}."
        return f"First fault: {where} has {errors}. The {self.blame} {self.name} is to blame. {advice}"


@dataclass(frozen=True, repr=False)
class Verification:
    sites: Sequence[SiteCheck]
    graphs: Sequence[GraphCheck]
    original_error: float
    error: float
    fault: Fault | None  # the first, in the order in which the model runs
    fallbacks: Sequence[Fallback]
    precision: Sequence[LinearPrecision] = ()
    precision_error: float | None = None  # with the linears in 8 bits, against the original

    @property
    def ok(self) -> bool:
        return self.fault is None

    def to_dict(self) -> dict[str, Any]:
        return {"version": 1, "ok": self.ok, **as_data(self)}

    def parts(self, verbose: bool = False) -> Iterator[RenderableType]:
        """The verdict comes first. Unless it is `verbose`, like sites and graphs share the row of their worst."""
        yield paragraph(str(self.fault or f"Within the policy: at most {ALLOWED_RATIO} times the original's error."))
        yield paragraph(f"End to end: {self.error:.2e} rewritten, {self.original_error:.2e} original")
        if self.precision_error is not None:
            yield paragraph(f"In 8 bits: {self.precision_error:.2e} against the original")
        sites = [
            ((s.op, s.kernel), s.ok, (s.original_error, s.rule_error, s.kernel_error), f"{s.module} {short(s.source)}")
            for s in self.sites
        ]
        yield from _errors("Sites", ["op", "kernel", "original", "rule", "with it"], sites, verbose)
        graphs = [
            ((g.backend,), g.ok, (g.original_error, g.lowered_error, g.backend_error), g.module or "(root)")
            for g in self.graphs
        ]
        yield from _errors("Graphs", ["backend", "original", "rewritten", "compiled"], graphs, verbose)
        yield from fallbacks("Fallbacks", self.fallbacks)
        yield from precision(self.precision, (), verbose)

    def to_text(self, verbose: bool = False) -> str:
        return as_text(self.parts(verbose))

    def __repr__(self) -> str:
        return self.to_text()


def _errors(title: str, columns: Sequence[str], checks: Sequence[Any], verbose: bool) -> Iterator[RenderableType]:
    """Each check is its names, whether it is right, its errors from the original's to the last, and its place."""
    groups: dict[object, list[Any]] = {}
    for index, (names, ok, errors, place) in enumerate(checks):
        groups.setdefault(index if verbose else (names, ok), []).append((names, ok, errors, place))
    rows = []
    for group in groups.values() if verbose else sorted(groups.values(), key=lambda group: group[0][1]):
        names, ok, errors, place = max(group, key=lambda check: check[2][-1] / max(check[2][0], FLOOR))
        figures = (f"{error:.1e}" for error in errors)
        rows.append([str(len(group)), *names, *figures, "ok" if ok else "OUTSIDE", place if verbose or not ok else ""])
    return grid(title if verbose else f"{title}, each row with its worst", ["sites", *columns, "", ""], rows)
