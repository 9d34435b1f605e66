"""Tables for the terminal, with repeated blocks folded."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from io import StringIO
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_NARROW = ("op", "sites", "kernel", "kind", "dtype")  # columns that are never wrapped


def as_text(parts: Iterable[RenderableType]) -> str:
    """For files and pipes, where a sentence should stay on one line."""
    text = StringIO()
    Console(file=text, width=1000, color_system=None).print(*parts, sep="\n")
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def printable(text: str) -> Text:
    """Names and messages come from the user's code: neither markup nor escape codes may act."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text))


def grid(title: str, columns: Sequence[str], rows: Sequence[Sequence[str | list[str]]]) -> Iterator[RenderableType]:
    """Nothing if there are no rows. A list is a cell of several lines."""
    if rows:
        body = Table(box=box.SIMPLE_HEAD, show_edge=False)
        for column in columns:
            justify: Any = "right" if column == "sites" else "left"
            body.add_column(column, justify=justify, overflow="fold", no_wrap=column in _NARROW)
        for row in rows:
            body.add_row(*(Text("\n").join(map(printable, [cell] if isinstance(cell, str) else cell)) for cell in row))
        yield Text(f"\n{title}", style="bold")
        yield body


def table(
    title: str, columns: Sequence[str], items: Iterable[Any], cells: Callable[[Any], tuple[str, ...]]
) -> Iterator[RenderableType]:
    """One row for all items with the same cells, with their number and their `module`s."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for item in items:
        groups.setdefault(cells(item), []).append(".".join(filter(None, [item.component, item.module])))
    rows: list[Any] = [(first, str(len(modules)), *rest, fold(modules)) for (first, *rest), modules in groups.items()]
    return grid(title, [columns[0], "sites", *columns[1:], "modules"], rows)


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
