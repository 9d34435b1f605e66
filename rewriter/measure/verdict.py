"""What `verify` found. Every error is relative, against the original code in higher precision."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rich.console import RenderableType

from rewriter.measure.accuracy import ALLOWED_RATIO
from rewriter.plan.precision import LinearPrecision
from rewriter.reports.report import Note
from rewriter.reports.table import as_text, grid, printable, short, table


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
    fallbacks: Sequence[Note]
    precision: Sequence[LinearPrecision] = ()
    precision_error: float | None = None  # with the linears in 8 bits, against the original

    @property
    def ok(self) -> bool:
        return self.fault is None

    def to_dict(self) -> dict[str, Any]:
        return {"version": 1, "ok": self.ok, **asdict(self)}

    def parts(self) -> Iterator[RenderableType]:
        def errors(*values: float, ok: bool) -> list[str]:
            return [*(f"{value:.2e}" for value in values), "ok" if ok else "OUTSIDE"]

        sites = [
            [
                s.op,
                s.module,
                short(s.source),
                s.kernel,
                *errors(s.original_error, s.rule_error, s.kernel_error, ok=s.ok),
            ]
            for s in self.sites
        ]
        yield from grid("Sites", ["op", "module", "source", "kernel", "original", "rule", "with kernel", ""], sites)
        graphs = [
            [g.module or "(root)", g.backend, *errors(g.original_error, g.lowered_error, g.backend_error, ok=g.ok)]
            for g in self.graphs
        ]
        yield from grid("Graphs", ["module", "backend", "original", "rewritten", "compiled", ""], graphs)
        yield from table("Fallbacks", ["kind", "reason"], self.fallbacks, lambda note: (note.kind, note.reason))
        yield ""
        yield printable(f"End to end: {self.error:.2e} rewritten, {self.original_error:.2e} original")
        yield printable(str(self.fault or f"Within the policy: at most {ALLOWED_RATIO} times the original's error."))

    def __repr__(self) -> str:
        return as_text(self.parts())
