"""Text and tables for a terminal of 80 columns, with repeated blocks folded. Lines break only between words."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len, chop_cells
from rich.console import RenderableType
from rich.text import Text

WIDTH = 80
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_FOLDERS = re.compile(r"(?<!\S)(?:[A-Za-z]:)?[/\\](?:[^\s/\\]+[/\\])+(?=[^\s/\\]+\.py:\d)")
_GAP, _BELOW = "  ", " " * 6


def as_text(parts: Iterable[RenderableType]) -> str:
    return "\n".join(map(str, parts))


def printable(text: str) -> Text:
    """Names and messages come from the user's code: neither markup nor escape codes may act."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text))


def paragraph(text: str, first: str = "", rest: str = _GAP, style: str = "") -> Text:
    """A source file is named without its folders. A dotted name that no line could hold breaks at a dot."""
    words = re.findall(r"\d+ \w+,?(?!\S)|\S+", _FOLDERS.sub("", printable(text).plain))  # a count keeps its noun
    room, lines = WIDTH - max(len(first), len(rest)), list[str]()
    for part in (part for word in words for part in _at_dots(word, room)):
        if lines and cell_len(lines[-1]) + 1 + cell_len(part) <= WIDTH:
            lines[-1] += f" {part}"
        else:
            lines.append((rest if lines else first) + part)
    return Text("\n".join(lines), style)


def _at_dots(word: str, room: int) -> Iterator[str]:
    while cell_len(word) > room:
        head = chop_cells(word, room)[0]
        end = max(head.rfind("."), head.rfind("/")) + 1 or len(head)
        yield word[:end]
        word = word[end:]
    yield word


def heading(title: str) -> Text:
    return Text(f"\n{title}", style="bold")


def grid(title: str, columns: Sequence[str], rows: Sequence[Sequence[str | list[str]]]) -> Iterator[RenderableType]:
    """Nothing if there are no rows. Where the columns do not fit, the widest go on lines below each row."""
    if not rows:
        return
    cells = [[", ".join([cell] if isinstance(cell, str) else cell) for cell in row] for row in (columns, *rows)]
    cells = [[_FOLDERS.sub("", printable(cell).plain) for cell in row] for row in cells]
    widths = {index: max(map(cell_len, column)) for index, column in enumerate(zip(*cells, strict=True))}
    while sum(width + len(_GAP) for width in widths.values()) > WIDTH:
        del widths[max(widths, key=widths.__getitem__)]

    def padded(row: Sequence[str], index: int) -> str:
        space = " " * (widths[index] - cell_len(row[index]))
        return space + row[index] if columns[index] == "sites" else row[index] + space

    yield heading(title)
    for row in cells:
        line = "".join(_GAP + padded(row, index) for index in widths).rstrip()
        yield Text(line, "dim" if row is cells[0] else "")
        for index in (index for index in range(len(row)) if index not in widths and row[index] and row is not cells[0]):
            yield paragraph(f"in {row[index]}" if columns[index] == "modules" else row[index], _BELOW, _BELOW)


def table(
    title: str,
    columns: Sequence[str],
    items: Iterable[Any],
    cells: Callable[[Any], tuple[str, ...]],
    most: int | None = None,
    with_modules: bool = True,
) -> Iterator[RenderableType]:
    """One row for all items with the same cells, with their number and their `module`s.

    With `most`, it gives only that many rows, those with the most items.
    """
    groups: dict[tuple[str, ...], list[str]] = {}
    for item in items:
        groups.setdefault(cells(item), []).append(".".join(filter(None, [item.component, item.module])))
    rows: list[Any] = []
    for (first, *rest), modules in sorted(groups.items(), key=lambda group: -len(group[1]) * bool(most))[:most]:
        names = fold(modules) if with_modules else []
        names = [*names[:3], f"and {len(names) - 3} more"] if most and len(names) > 4 else names
        rows.append((first, str(len(modules)), *rest, *[names] * with_modules))
    yield from grid(title, [columns[0], "sites", *columns[1:], *["modules"] * with_modules], rows)
    if len(groups) > len(rows):
        yield Text(f"{_GAP}and {len(groups) - len(rows)} more rows")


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
