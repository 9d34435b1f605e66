"""Text and tables for a terminal of 80 columns, with repeated blocks folded."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from rewriter.plan.graph import dotted

WIDTH = 80
_LAYOUT = Console(width=WIDTH, legacy_windows=False)  # it prints nothing
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_FOLDERS = re.compile(r"(?<!\S)(?:[A-Za-z]:)?[/\\](?:[^\s/\\]+[/\\])+(?=[^\s/\\]+\.py:\d)")
_AFTER_COUNT = re.compile(r"(?<=\d) (?=\w+(,|$))")
_TIE = "\ue000"  # a space at which no line breaks; `printable` leaves none in a text
_GAP, _BELOW = "  ", " " * 6
_FIGURES = ("sites", "ms", "MB", "added", "removed")  # the columns that align right


def as_text(parts: Iterable[RenderableType]) -> str:
    return "\n".join(map(str, parts))


def printable(text: str) -> Text:
    """Names and messages come from the user's code: neither markup nor escape codes may act."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text))


def _plain(text: str) -> str:
    """A source file is named without its folders."""
    return _FOLDERS.sub("", printable(text).plain)


def paragraph(text: str, first: str = "", rest: str = _GAP, style: str = "") -> Text:
    """`first` and `rest` indent the lines. A count stays with its noun."""
    lines = Text(_AFTER_COUNT.sub(_TIE, _plain(text))).wrap(_LAYOUT, WIDTH - max(len(first), len(rest)))
    return Text(first + f"\n{rest}".join(line.plain.rstrip() for line in lines).replace(_TIE, " "), style)


def heading(title: str) -> Text:
    return Text(f"\n{title}", style="bold")


def grid(title: str, columns: Sequence[str], rows: Sequence[Sequence[str | list[str]]]) -> Iterator[RenderableType]:
    """Nothing if there are no rows.

    Where the columns do not fit, the widest go on lines below each row: in a narrow column, names would be cut up.
    """
    if not rows:
        return
    cells = [[_plain(x if isinstance(x, str) else ", ".join(x)) for x in row] for row in (columns, *rows)]
    widths = {index: max(map(cell_len, column)) for index, column in enumerate(zip(*cells, strict=True))}
    while sum(width + len(_GAP) for width in widths.values()) > WIDTH:
        del widths[max(widths, key=widths.__getitem__)]
    header, *lines = _aligned([[row[index] for index in widths] for row in cells])
    yield heading(title)
    yield Text(header, "dim")
    for line, row in zip(lines, cells[1:], strict=True):
        yield Text(line)
        for index, cell in enumerate(row):
            if cell and index not in widths:
                yield paragraph(f"in {cell}" if columns[index] == "modules" else cell, _BELOW, _BELOW)


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """One line for each row, of which the first names the columns."""
    columns = (Column(justify="right" if name in _FIGURES else "left", no_wrap=True) for name in rows[0])
    layout = Table.grid(*columns, padding=(0, 0, 0, len(_GAP)), pad_edge=True, collapse_padding=False)
    for row in rows:
        layout.add_row(*map(Text, row or [""]))
    return ["".join(part.text for part in line).rstrip() for line in _LAYOUT.render_lines(layout)]


def table(
    title: str,
    columns: Sequence[str],
    entries: Iterable[tuple[Any, ...]],
    most: int | None = None,
    with_modules: bool = True,
) -> Iterator[RenderableType]:
    """Each entry is a record and its cells. Those with the same cells share a row, with their number and `module`s.

    With `most`, it gives only that many rows, those with the most entries.
    """
    modules: dict[tuple[str, ...], list[str]] = {}
    for record, *cells in entries:
        modules.setdefault(tuple(cells), []).append(dotted(record.component, record.module))
    shown = sorted(modules, key=lambda key: -len(modules[key]))[:most] if most else list(modules)
    rows = [[columns[0], "sites", *columns[1:], "modules"]]
    for key in shown:
        names = fold(modules[key])
        if most and len(names) > 4:
            names[3:] = [f"and {len(names) - 3} more"]
        rows.append([key[0], str(len(modules[key])), *key[1:], ", ".join(names)])
    header, *rows = rows if with_modules else [row[:-1] for row in rows]
    yield from grid(title, header, rows)
    if len(modules) > len(shown):
        yield Text(f"{_GAP}and {len(modules) - len(shown)} more rows")


def fold(modules: Iterable[str]) -> list[str]:
    """`blocks.0.mlp`, `blocks.1.mlp`, ... become `blocks.[0-59].mlp`, and siblings share a line."""
    indices: dict[tuple[str, str], set[int]] = {}
    for module in modules:
        index = _INDEX.search(module)
        around = (module[: index.start()], module[index.end() :]) if index else (module, "")
        indices.setdefault(around, set()).update([int(index[0])] if index else [])
    siblings: dict[str, list[str]] = {}
    for (head, tail), found in indices.items():
        parent, dot, leaf = (f"{head}{_ranges(found)}{tail}" or "(root)").rpartition(".")
        siblings.setdefault(parent + dot, []).append(leaf)
    return [
        parent + (f"{{{', '.join(leaves)}}}" if parent and len(leaves) > 1 else ", ".join(leaves))
        for parent, leaves in siblings.items()
    ]


def _ranges(numbers: set[int]) -> str:
    starts = sorted(n for n in numbers if n - 1 not in numbers)
    ends = sorted(n for n in numbers if n + 1 not in numbers)
    spans = ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
    return f"[{spans}]" if len(numbers) > 1 else spans


def short(source: str) -> str:
    return Path(source).name
