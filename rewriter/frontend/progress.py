"""Tells the user that a compile or a calibration is under way: on a terminal, and through the logger `rewriter`."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from rewriter.reports.table import printable

log = logging.getLogger("rewriter")


@contextmanager
def compiling(title: str, is_shown: bool) -> Iterator[None]:
    log.info("compiling %s", title)
    with _spinner(title) if is_shown and sys.stderr and sys.stderr.isatty() else nullcontext():
        yield


@contextmanager
def counting(most_runs: int) -> Iterator[Callable[[], None]]:
    """A calibration's bar, and what advances it."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    log.info("calibrating, in at most %d runs", most_runs)
    columns, console = (*Progress.get_default_columns()[:2], MofNCompleteColumn()), Console(stderr=True)
    with Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False) as bar:
        yield partial(bar.advance, bar.add_task("rewriter: calibrating; runs, of the most", total=most_runs))


def _spinner(title: str) -> Any:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("rewriter: compiling {task.description}", markup=False), TimeElapsedColumn()
    undisturbed: Any = {"redirect_stdout": False, "redirect_stderr": False}
    spinner = Progress(*columns, console=Console(stderr=True), transient=True, **undisturbed)
    spinner.add_task(printable(title).plain, total=None)
    return spinner
