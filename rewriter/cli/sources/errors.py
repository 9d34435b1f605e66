"""Turns what goes wrong in a user's code into one line that says where."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rewriter.errors import RewriteError, summary

WRITE_A_MODEL_FILE = "write a model file that defines `model` and `example_inputs`"


@contextmanager
def blaming(file: str) -> Iterator[None]:
    """Any failure becomes a RewriteError that starts with `file:line`."""
    path = Path(file).absolute()
    try:
        yield
    except (Exception, SystemExit) as error:
        line = _line_in(path, error)
        raise RewriteError(f"{file}{f':{line}' if line else ''}: {_cause(error, path)}") from error


@contextmanager
def without_logs() -> Iterator[None]:
    """Keeps an error to one line. While tracing, for one, torch logs a traceback for each before raising it."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(before)


def _line_in(path: Path, error: BaseException) -> int | None:
    if isinstance(error, SyntaxError) and error.filename == str(path):
        return error.lineno
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == str(path)]
    return lines[-1] if lines else None


def _cause(error: BaseException, path: Path) -> str:
    if isinstance(error, SystemExit):
        return f"it exited ({error.code or 0!r}) before giving a model" + _arguments_hint(error)
    if isinstance(error, SyntaxError) and error.filename == str(path):
        return f"{type(error).__name__}: {error.msg}"
    if isinstance(error, RewriteError):
        return str(error)
    return summary(error) + _forward_elsewhere(error, path)


def _arguments_hint(error: SystemExit) -> str:
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
    return "; its own arguments go after `--`" if error.code and "argparse" in modules else ""


def _forward_elsewhere(error: BaseException, path: Path) -> str:
    """Wrong inputs fail inside the model, whose code may be in another file."""
    places = [
        (Path(frame.f_code.co_filename), line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_name == "forward" and not frame.f_globals.get("__name__", "").startswith("torch.")
    ]
    if not places or places[-1][0] == path:
        return ""
    file, line = places[-1]
    return f" (in forward, at {file.name}:{line})"
