"""Gets a model and its inputs from whatever the user has."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from rewriter.sources import model_file
from rewriter.sources.subject import Subject


def load_model(
    source: str | PathLike[str], *, module: str | None = None, size: str | None = None, script_args: Sequence[str] = ()
) -> Subject:
    return model_file.load(Path(source))
