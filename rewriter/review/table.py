"""A report for the terminal, with repeated blocks folded."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from rewriter.review.report import Report

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def as_text(report: "Report") -> str:
    text = StringIO()
    show(report, Console(file=text, width=160, color_system=None))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def show(report: "Report", console: Console) -> None:
    for part in _parts(report):
        console.print(part)


def printable(text: str) -> Text:
    """Names and messages come from the user's code: neither markup nor escape codes may act."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text))


def _parts(report: "Report") -> Iterator[RenderableType]:
    counts = ", ".join(f"{count} {op}" for op, count in report.counts.items()) or "no matches"
    backend = f" with {report.backend}" if report.backend else ""
    yield printable(f"On {report.platform}{backend}: {counts}")
    by_op = sorted(report.matches, key=lambda site: list(report.counts).index(site.op))
    yield from _table("Matches", ["op", "kernel", "source"], by_op, lambda s: (s.op, s.kernel, _short(s.source)))
    yield from _table(
        "Near misses",
        ["op", "reason", "source"],
        report.near_misses,
        lambda m: (m.op, m.reason, _short(m.source)),
    )
    tuned = [site for site in report.tuned if site.kernel != "plain"]
    yield from _table("Tuned operators", ["op", "kernel"], tuned, lambda s: (s.op, s.kernel))
    declined = [_Declined(s.op, s.module, *why) for s in (*report.matches, *report.tuned) for why in s.declined.items()]
    yield from _table("Declined kernels", ["op", "kernel", "reason"], declined, lambda d: (d.op, d.kernel, d.reason))
    yield from _table("Fallbacks", ["kind", "reason"], report.fallbacks, lambda n: (n.kind, n.reason))
    yield from _table("Runs as written", ["kind", "reason"], report.untouched, lambda n: (n.kind, n.reason))


class _Declined(NamedTuple):
    op: str
    module: str
    kernel: str
    reason: str


def _table(
    title: str, columns: Sequence[str], items: Iterable[Any], cells: Callable[[Any], tuple[str, ...]]
) -> Iterator[Table]:
    rows: dict[tuple[str, ...], list[str]] = {}
    for item in items:
        rows.setdefault(cells(item), []).append(item.module)
    if rows:
        table = Table(
            title=f"\n{title}", title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, show_edge=False
        )
        for column in (columns[0], "sites", *columns[1:], "modules"):
            whole = column in ("op", "sites", "kernel")
            table.add_column(column, justify="right" if column == "sites" else "left", overflow="fold", no_wrap=whole)
        for (first, *rest), modules in rows.items():
            table.add_row(
                *map(printable, [first, str(len(modules)), *rest]),
                Text("\n").join(map(printable, fold(modules))),
            )
        yield table


def fold(modules: Iterable[str]) -> list[str]:
    """`blocks.0.mlp`, `blocks.1.mlp`, ... become `blocks.[0-59].mlp`, and siblings share a line."""
    indices: dict[tuple[str, str], set[int]] = {}
    for module in modules:
        index = _INDEX.search(module)
        around = (module[: index.start()], module[index.end() :]) if index else (module, "")
        indices.setdefault(around, set()).update([int(index[0])] if index else [])
    names = [f"{head}{_ranges(sorted(found))}{tail}" or "(root)" for (head, tail), found in indices.items()]
    siblings: dict[str, list[str]] = {}
    for name in names:
        parent, dot, leaf = name.rpartition(".")
        siblings.setdefault(parent + dot, []).append(leaf)
    return [
        parent + (f"{{{', '.join(leaves)}}}" if parent and len(leaves) > 1 else ", ".join(leaves))
        for parent, leaves in siblings.items()
    ]


def _ranges(numbers: Sequence[int]) -> str:
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    spans = ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
    return f"[{spans}]" if len(numbers) > 1 else spans


def _short(source: str) -> str:
    return Path(source).name
