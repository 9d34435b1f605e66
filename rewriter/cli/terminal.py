"""A command's streams. Only the result goes to stdout; progress, errors and the user's own output go to stderr."""

import json
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from typing import Any, TextIO

import typer
from rich.console import Console, RenderableType

from rewriter.errors import RewriteError, summary
from rewriter.reports.files import finite
from rewriter.reports.table import as_text, printable


@contextmanager
def working(debug: bool, has_spinner: bool = True) -> Iterator[Callable[[str], None]]:
    """Shows progress on a terminal, and turns an error into a short message and exit status 2."""
    console = Console(file=sys.stderr, force_terminal=has_spinner and sys.stderr.isatty())
    others = sys.stderr if _results() is sys.stdout else sys.stdout
    try:
        with redirect_stdout(others), console.status("Starting") as status:
            yield status.update
    except Exception as error:
        if debug:
            traceback.print_exc()
        complain(str(error) if isinstance(error, RewriteError) else summary(error))
        raise typer.Exit(2) from error


def show(result: dict[str, Any] | Iterable[RenderableType]) -> None:
    results = _results()
    if isinstance(result, dict):
        print(json.dumps(finite(result), indent=2), file=results, flush=True)
    elif results.isatty():
        Console(file=results, soft_wrap=True).print(*result, sep="\n")
    else:
        print(as_text(result), file=results, flush=True)


def complain(message: str) -> None:
    Console(stderr=True, soft_wrap=True).print(printable(f"rewriter: {message}"))


def _results() -> TextIO:
    """A program that runs the command in its own process, with another `sys.stdout`, keeps its descriptors."""
    return _take_stdout() if sys.stdout is sys.__stdout__ else sys.stdout


@cache
def _take_stdout() -> TextIO:
    """Points descriptor 1 at stderr for good: the user's threads, children and exit handlers outlive the command."""
    sys.stdout.flush()
    results = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    return results
