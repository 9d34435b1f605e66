"""The `rewriter` command."""

import atexit
import gc
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

import rewriter
from rewriter.errors import summary
from rewriter.review.table import printable, show

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """See what rewriter does to a model."""
    # Importing and tracing make millions of objects that all stay alive; scanning them costs seconds.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)


@app.command()
def show_matches(
    file: Annotated[Path, typer.Argument(help="A Python file that defines `model` and `example_inputs`.")],
    platform: Annotated[str, typer.Option(help="The platform whose kernels are chosen.")] = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """List the ops that are found in a model, with their kernels and source lines."""
    from rewriter.review.model_file import load

    try:
        with redirect_stdout(sys.stderr):
            subject = load(file)
            report = rewriter.find_matches(subject.model, subject.args, subject.kwargs, platform=platform)
    except Exception as error:
        Console(stderr=True, soft_wrap=True).print(printable(f"rewriter: {file}: {summary(error)}"))
        raise typer.Exit(2) from error
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        show(report, Console(width=None if sys.stdout.isatty() else 160))
