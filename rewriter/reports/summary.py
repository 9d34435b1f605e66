"""A report as a terminal shows it: what runs fused, what does not and what to do about that, and then the details."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from rich.console import RenderableType

from rewriter.plan.fallback import Fallback
from rewriter.plan.graph import CACHE, COMPILED, FILE, FIRST_CALL, NO_BACKEND, PLAIN, SHARED, PassRun, Site
from rewriter.plan.precision import Budget, LinearPrecision
from rewriter.reports import calibration, split
from rewriter.reports.table import fold, grid, heading, paragraph, short, table

Parts = Iterator[RenderableType]
_MOST_ROWS = 6
_LIBRARIES = {"site-packages", "dist-packages"}  # code in these is not the user's to change
_ORIGINS = {
    COMPILED: "compiled",
    SHARED: "traced and shared",
    CACHE: "taken from the cache",
    FILE: "taken from the file",
}


def in_words(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {op}" for op, count in counts.items()) or "no matches"


def parts_of(report: Any, verbose: bool) -> Parts:
    most = None if verbose else _MOST_ROWS
    backend = f" with {report.backend}" if report.backend else ""
    rest = f"; running as written: {', '.join(fold(report.as_written))}" if report.as_written else ""
    yield paragraph(f"On {report.platform}{backend}: {in_words(report.counts)}{rest}", style="bold")
    yield from _shortfalls(report, most)
    yield from _rewrites(report, verbose)
    yield from split.parts_of(report, most)
    yield from _own_passes(report.passes)
    yield from precision(report.precision, report.budget, verbose)
    yield from calibration.parts_of(report.calibration) if report.calibration else ()
    yield from grid("Components", ["name", "class", "result"], [[x.name, x.kind, x.remark] for x in report.components])
    again = [(x, x.origin, x.cause) for x in report.compiles if x.cause not in ("", FIRST_CALL)]
    yield from table("Compiled again", ["origin", "because"], again, most)
    yield from fallbacks("Not checked", report.unchecked, most)
    if verbose:
        yield from _declined("Declined kernels", [*report.matches, *report.tuned])
        yield from table("Not cached", ["reason"], [(x, x.not_stored) for x in report.compiles if x.not_stored])
        yield from fallbacks("Runs as written", report.untouched)
        yield from _passes(report.passes)
    yield from _circumstances(report)
    if not verbose:
        yield paragraph("For every site and reason, add --verbose or call to_text(verbose=True).", style="dim")


def _shortfalls(report: Any, most: int | None) -> Parts:
    """The costliest come first."""
    refused = [site for site in report.matches if site.kernel == PLAIN and site.declined and not site.passed_over]
    if not (report.fallbacks or report.near_misses or refused):
        yield paragraph("Nothing was missed, refused or left uncompiled." if report.matches else "No rule came close.")
    yield from fallbacks("Graph breaks and fallbacks", report.fallbacks, most)
    yield from map(_advice, dict.fromkeys(filter(None, (why.advice or why.kind.advice for why in report.fallbacks))))
    misses = [(miss, miss.op, short(miss.source), miss.reason) for miss in report.near_misses]
    yield from table("Near misses", ["op", "source", "reason"], misses, most)
    own = (miss for miss in report.near_misses if not _LIBRARIES.intersection(PurePath(miss.source).parts))
    yield from map(_advice, dict.fromkeys(miss.advice for miss in own if miss.advice))
    yield from _declined("Matched, but no kernel takes it", refused, most)
    if refused:
        yield _advice("Nothing is wrong: the plain form runs. `rewriter doctor` lists what this machine lacks.")


def _advice(text: str) -> RenderableType:
    return paragraph(f"What to do: {text}", "  ", "  ")


def _declined(title: str, sites: Sequence[Site], most: int | None = None) -> Parts:
    reasons = [(site, f"{site.op}: {kernel}", why) for site in sites for kernel, why in site.declined.items()]
    return table(title, ["op: kernel", "reason"], reasons, most)


def fallbacks(title: str, found: Sequence[Fallback], most: int | None = None) -> Parts:
    return table(title, ["kind", "reason"], [(why, why.kind, why.reason) for why in found], most)


def _rewrites(report: Any, verbose: bool) -> Parts:
    def kernels(title: str, what: str, sites: Sequence[Site], is_main: bool = False) -> Parts:
        if verbose:
            return table(title, [what, "kernel", "source"], [(x, x.op, x.kernel, short(x.source)) for x in sites])
        entries = [(x, x.op, x.kernel) for x in sites]
        return table(title, [what, "kernel"], entries, len(sites) if is_main else None, with_modules=is_main)

    matches = sorted(report.matches, key=lambda site: site.op)
    yield from kernels("Runs fused", "op", [site for site in matches if site.kernel != PLAIN], is_main=True)
    if plain := [site for site in matches if site.kernel == PLAIN]:
        yield from kernels("Runs in its plain form", "op", plain, is_main=True)
        rest = ", which the backend may fuse" if report.backend != NO_BACKEND else ""
        yield paragraph(f"plain: the op's own PyTorch code{rest}.", "  ", style="dim")
    yield from kernels("Fusions", "group", report.fusions)
    yield from kernels("Tuned operators", "op", [site for site in report.tuned if site.kernel != PLAIN])
    inexact = [(x, x.kernel, x.approximation) for x in (*matches, *report.tuned) if x.approximation]
    yield from table("Approximations", ["kernel", "computes"], inexact)


def _own_passes(runs: Sequence[PassRun]) -> Parts:
    if edits := [run for run in runs if run.is_own and (run.added or run.removed)]:
        yield heading("Your passes")
    for run in edits:
        where = f" in {run.component}" if run.component else ""
        yield paragraph(f"{run.name} added {run.added} and removed {run.removed} of the nodes{where}.", "  ")


def _passes(runs: Sequence[PassRun]) -> Parts:
    for component in dict.fromkeys(run.component for run in runs):
        rows = [
            [run.stage, run.name, f"{run.seconds * 1e3:.1f}", str(run.added or ""), str(run.removed or "")]
            for run in runs
            if run.component == component
        ]
        title = f"Passes of {component}" if component else "Passes"
        yield from grid(f"{title}, summed over the distinct graphs", ["stage", "pass", "ms", "added", "removed"], rows)


def precision(records: Sequence[LinearPrecision], budgets: Sequence[Budget], verbose: bool) -> Parts:
    if not records:
        return
    low = [x for x in records if x.is_eight_bit]
    yield heading("Precision")
    counts = in_words(Counter(f"in {x.dtype}" + (x.kernel and f" on {x.kernel}") for x in records))
    work = sum(x.flops for x in records)
    share = f" {sum(x.flops for x in low) / work:.0%} of the measured work is in 8 bits." if work else ""
    yield paragraph(f"Linears: {counts}.{share}", "  ")
    for budget in (x for x in budgets if x.error is not None):
        cost = f"as measured once, in {budget.extra_passes} extra passes"
        yield paragraph(f"The output's error is {budget.error:.2g} of at most {budget.max_error:g}, {cost}.", "  ")
    copies, hosted = sum(x.copy_bytes for x in records) / 1e6, sum(x.host_bytes for x in records) / 1e6
    if copies or hosted:
        memory = f"The device holds {copies:,.1f} MB of copies, and the host {hosted:,.1f} MB of originals."
        yield paragraph(memory, "  ")
    most = None if verbose else _MOST_ROWS
    stayed = [(x, x.dtype, x.reason) for x in records if x.reason]
    yield from table("Kept in high precision", ["dtype", "reason"], stayed, most)
    declined = [(x, kernel, why) for x in low for kernel, why in x.declined.items() if verbose or x.kernel == PLAIN]
    yield from table("Declined 8-bit kernels", ["kernel", "reason"], declined, most)
    if verbose:
        measured = sorted((x for x in records if x.error is not None), key=lambda x: -(x.error or 0))
        rows = [[x.dtype, f"{x.error:.4f}", "yes" if x.rotated else "no", x.module] for x in measured]
        yield from grid("Each linear's own error in 8 bits", ["dtype", "error", "rotated", "module"], rows)


def _circumstances(report: Any) -> Parts:
    yield ""
    versions = ", ".join(f"{package} {version}" for package, version in report.versions.items())
    chip = report.chip or report.hardware
    yield paragraph(f"Chip: {chip}, with {versions}" if chip else f"With {versions}")
    yield from (paragraph(f"Assumed: {assumption}") for assumption in report.assumptions)
    times = {words: [x.seconds for x in report.compiles if x.origin == origin] for origin, words in _ORIGINS.items()}
    if parts := [f"{len(seconds)} {words} in {sum(seconds):.1f} s" for words, seconds in times.items() if seconds]:
        yield paragraph(f"Graphs: {', '.join(parts)}")
    if (calls := report.calls).optimized or calls.as_written:
        kinds = sum((Counter({f"({x.kind})": x.count}) for x in calls.causes), Counter[str]())
        causes = f": {in_words(kinds)}" if kinds else ""
        yield paragraph(f"Calls of regions: {calls.optimized} optimized, {calls.as_written} as written{causes}")
