"""Gets a pipeline and its requests from a script, for `rewriter calibrate`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rewriter.cli.sources.python_file import PythonFile
from rewriter.errors import RewriteError


@contextmanager
def pipeline_and_requests(path: Path, args: Sequence[str], output: Path | None) -> Iterator[tuple[Any, Any]]:
    """The body runs in the script's environment. What is under `if __name__ == "__main__"` does not run."""
    file = PythonFile(path.absolute())
    with file.environment(args):
        file.run()
        if output and output.exists() and any(own.exists() and own.samefile(output) for own in file.files()):
            raise RewriteError(f"writing {output} would overwrite one of its own files")
        defined = vars(file.module)
        if missing := [f"`{name}`" for name in ("pipe", "requests") if name not in defined]:
            raise RewriteError(f"it does not define {' or '.join(missing)}; `requests` lists keywords for `pipe(...)`")
        yield defined["pipe"], defined["requests"]
