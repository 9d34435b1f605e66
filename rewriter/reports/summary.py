"""A report as a terminal shows it: what runs fused, what does not and what to do about that, and then the details."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import RenderableType

from rewriter.plan.graph import FIRST_CALL, PLAIN
from rewriter.reports.records import Note, Site
from rewriter.reports.table import fold, grid, heading, paragraph, short, table

Parts = Iterator[RenderableType]
_MOST_ROWS = 6
_ORIGINS = {
    "compiled": "compiled",
    "shared": "traced and shared",
    "cache": "taken from the cache",
    "file": "taken from the file",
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
    yield from precision(report.precision, report.budget, verbose)
    yield from grid("Components", ["name", "class", "result"], [[x.name, x.kind, x.remark] for x in report.components])
    again = [x for x in report.compiles if x.cause not in ("", FIRST_CALL)]
    yield from table("Compiled again", ["origin", "because"], again, lambda x: (x.origin, x.cause), most)
    yield from _notes("Not checked", report.unchecked, most)
    if verbose:
        yield from _notes("Declined kernels", _declined([*report.matches, *report.tuned], with_slower=True), None)
        unstored = [Note(x.module, "cache", x.not_stored, x.component) for x in report.compiles if x.not_stored]
        yield from _notes("Not cached", unstored, None)
        yield from _notes("Runs as written", report.untouched, None)
    yield from _circumstances(report)
    if not verbose:
        yield paragraph("For every site and reason, add --verbose or call to_text(verbose=True).", style="dim")


def _shortfalls(report: Any, most: int | None) -> Parts:
    """The costliest come first."""
    refused = _declined([site for site in report.matches if site.kernel == PLAIN], with_slower=False)
    if not (report.fallbacks or report.near_misses or refused):
        yield paragraph("Nothing was missed, refused or left uncompiled." if report.matches else "No rule came close.")
    yield from _notes("Graph breaks and fallbacks", report.fallbacks, most)
    yield from map(_advice, dict.fromkeys(filter(None, (note.kind.advice for note in report.fallbacks))))
    columns = ["op", "source", "reason"]
    yield from table("Near misses", columns, report.near_misses, lambda m: (m.op, short(m.source), m.reason), most)
    if report.near_misses:
        yield _advice("These run as written. Change the line if it means the op, or add a rule.")
    yield from _notes("Matched, but no kernel takes it", refused, most, "op: kernel")
    if refused:
        yield _advice("Nothing is wrong: the plain form runs. `rewriter doctor` lists what this machine lacks.")


def _advice(text: str) -> RenderableType:
    return paragraph(f"What to do: {text}", "  ", "  ")


def _declined(sites: Sequence[Site], with_slower: bool) -> list[Note]:
    return [
        Note(site.module, f"{site.op}: {kernel}", why, site.component)
        for site in sites
        for kernel, why in site.declined.items()
        if with_slower or (kernel not in site.passed_over and not site.passed_over)
    ]


def _notes(title: str, notes: Sequence[Note], most: int | None, column: str = "kind") -> Parts:
    return table(title, [column, "reason"], notes, lambda note: (note.kind, note.reason), most)


def _rewrites(report: Any, verbose: bool) -> Parts:
    def cells(site: Site) -> tuple[str, ...]:
        return site.op, site.kernel, *[short(site.source)] * verbose

    matches, columns = sorted(report.matches, key=lambda site: site.op), ["kernel", *["source"] * verbose]
    yield from table("Runs fused", ["op", *columns], matches, cells, None if verbose else len(matches))
    if any(site.kernel == PLAIN for site in matches):
        yield paragraph("plain: the op's own PyTorch code, which the backend may fuse.", "  ", style="dim")
    yield from table("Fusions", ["group", *columns], report.fusions, cells, with_modules=verbose)
    tuned = [site for site in report.tuned if site.kernel != PLAIN]
    yield from table("Tuned operators", ["op", *columns], tuned, cells, with_modules=verbose)
    inexact = [site for site in (*matches, *report.tuned) if site.approximation]
    yield from table("Approximations", ["kernel", "computes"], inexact, lambda s: (s.kernel, s.approximation))


def precision(records: Sequence[Any], budgets: Sequence[Any], verbose: bool) -> Parts:
    if not records:
        return
    low = [x for x in records if x.is_eight_bit]
    yield heading("Precision")
    counts = in_words(Counter(f"in {x.dtype}" + (x.kernel and f" on {x.kernel}") for x in records))
    work = sum(x.flops for x in records)
    share = f" {sum(x.flops for x in low) / work:.0%} of the measured work is in 8 bits." if work else ""
    yield paragraph(f"Linears: {counts}.{share}", "  ")
    for x in (x for x in budgets if x.error is not None):
        cost = f"as of check {x.checks}, after {x.extra_passes} extra passes"
        yield paragraph(f"The output's error is {x.error:.2g} of at most {x.max_error:g}, {cost}.", "  ")
    copies, hosted = sum(x.copy_bytes for x in records), sum(x.host_bytes for x in records)
    if copies or hosted:
        yield paragraph(
            f"The device holds {copies / 1e6:,.1f} MB of copies, and the host {hosted / 1e6:,.1f} MB of originals.",
            "  ",
        )
    stayed = [x for x in records if x.reason]
    yield from table(
        "Kept in high precision",
        ["dtype", "reason"],
        stayed,
        lambda x: (x.dtype, x.reason),
        None if verbose else _MOST_ROWS,
    )
    declined = [
        Note(x.module, name, why, x.component)
        for x in low
        for name, why in x.declined.items()
        if verbose or x.kernel == PLAIN
    ]
    yield from _notes("Declined 8-bit kernels", declined, None if verbose else _MOST_ROWS, "kernel")
    measured = sorted((x for x in records if verbose and x.error is not None), key=lambda x: -x.error)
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
