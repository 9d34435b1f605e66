"""How the tokens are split among ranks, as a terminal shows it."""

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType

from rewriter.reports.table import fold, heading, paragraph, short, table


def megabytes(count: int) -> str:
    return f"{count / 1e6:,.{1 if count >= 1e6 else 4}f}"


def in_a_sentence(report: Any) -> str:
    if not report.split:
        return "No block's tokens are split."
    sent = megabytes(sum(x.bytes for x in report.collectives))
    return f"Split: {', '.join(fold(report.split))}. A rank sends {sent} MB in {len(report.collectives)} collectives."


def parts_of(report: Any, most: int | None) -> Iterator[RenderableType]:
    if report.ranks == 1:
        return
    yield heading(f"Tokens on {report.ranks} ranks")
    yield paragraph(in_a_sentence(report), "  ")
    collectives = [(x, x.op, megabytes(x.bytes), short(x.source), x.reason) for x in report.collectives]
    yield from table("Collectives", ["op", "MB", "source", "reason"], collectives, most)
    mixers = [(x, x.op, short(x.source)) for x in report.mixers]
    yield from table("Gets whole tensors, since it may mix tokens", ["op", "source"], mixers, most)
