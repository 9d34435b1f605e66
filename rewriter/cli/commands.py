"""The `rewriter` command. It exits with 1 when a check fails, and with 2 when it could not be run."""

import atexit
import gc
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

import typer

import rewriter
from rewriter.cache.disk import cache_contents, clear_cache
from rewriter.cli.arguments import (
    AsJson,
    CompileFlags,
    Debug,
    OptionalSource,
    PreviewFlags,
    SizedSource,
    Source,
    Verbose,
    given,
    with_groups,
)
from rewriter.cli.sources import LoadedModel, load_model, split_name
from rewriter.cli.sources.errors import blaming, without_logs
from rewriter.cli.terminal import complain, show, working
from rewriter.errors import RewriteError
from rewriter.reports.benchmark import parts_of as benchmark_parts
from rewriter.reports.files import check_destination, check_export, drafting, finite
from rewriter.reports.losses import losses
from rewriter.reports.table import grid, heading, paragraph, printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"rewriter {rewriter.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """See and check what rewriter does to a model. A command's own --help lists the platforms and backends."""
    # Importing and tracing make millions of objects that all stay alive; scanning them costs seconds.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)


@app.command()
@with_groups
def show_matches(
    source: SizedSource,
    flags: PreviewFlags,
    expect: Annotated[Path | None, typer.Option(help="An earlier --json output. Exit with 1 on a loss.")] = None,
    verbose: Verbose = False,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """List a model's matches with their kernels and source lines, and explain what did not match."""
    with working(debug) as progress:
        earlier = _earlier_report(expect) if expect else {"counts": {}}
        with _loaded(source, flags, progress, debug) as (loaded, options):
            report = rewriter.find_matches(loaded.model, loaded.args, loaded.kwargs, **options)
        with blaming(str(expect)):
            lost = losses(earlier, data := report.to_dict())
    data["assumptions"] += loaded.assumptions
    show(data if as_json else [*_origin(loaded), *report.parts(verbose)])
    for loss in lost:
        complain(str(loss))
    raise typer.Exit(1 if lost else 0)


@app.command()
@with_groups
def passes(source: OptionalSource, flags: PreviewFlags, as_json: AsJson = False, debug: Debug = False) -> None:
    """List the passes that will run on each graph, in order, by stage."""
    with working(debug) as progress:
        from rewriter.api import list_passes

        if source.source:
            with _loaded(source, flags, progress, debug) as (loaded, options):
                platform, steps = list_passes(loaded.model, **options)
        elif any(vars(source).values()):
            raise RewriteError("--module and the size options need a SOURCE")
        else:
            platform, steps = list_passes(**flags.options())
    rows = [{"stage": step.stage.name.lower(), "name": step.name, "summary": step.summary} for step in steps]
    show({"version": 1, "platform": platform, "passes": rows} if as_json else _by_stage(platform, rows))


@app.command()
@with_groups
def export(
    *,
    output: Annotated[Path, typer.Option("--output", "-o", help="Ends in .html, .svg, .py, .json or .onnx.")],
    stage: Annotated[
        str,
        typer.Option(
            help="captured, normalized, recognized, fused (one node for each op) or lowered (with fusions and kernels)."
        ),
    ] = "fused",
    measure: Annotated[
        bool, typer.Option("--measure", help="Add the errors that verify finds; needs weights.")
    ] = False,
    source: SizedSource,
    flags: PreviewFlags,
    debug: Debug = False,
) -> None:
    """Write the rewritten graphs as a page, a picture, code, data or an ONNX model."""
    with working(debug) as progress:
        check_export(output, stage)
        output = output.absolute()
        with _loaded(source, flags, progress, debug, output) as (loaded, options):
            options.update(stage=stage, measure=measure)
            remarks = rewriter.export(loaded.model, output, loaded.args, loaded.kwargs, **options)
    show([*_origin(loaded), printable(f"Wrote {output}"), *map(paragraph, remarks)])


@app.command()
@with_groups
def verify(
    source: SizedSource, flags: CompileFlags, verbose: Verbose = False, as_json: AsJson = False, debug: Debug = False
) -> None:
    """Measure the error of every rewritten site on its real activations, and name the first at fault."""
    with working(debug) as progress, _loaded(source, flags, progress, debug) as (loaded, options):
        progress("Running each site three ways")
        result = rewriter.verify(loaded.model, loaded.args, loaded.kwargs, **options)
    show(result.to_dict() if as_json else [*_origin(loaded), *result.parts(verbose)])
    raise typer.Exit(0 if result.ok else 1)


@app.command()
@with_groups
def profile(
    *,
    against: Annotated[str | None, typer.Option(help="`compile` adds torch.compile to the comparison.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="How often each variant is timed.")] = 5,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="An .svg file to draw the chart in.")] = None,
    source: Source,
    flags: CompileFlags,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Time the model before and after, as a whole and op by op."""
    with working(debug) as progress:
        if output:
            check_destination(output := output.absolute(), [".svg"])
        with _loaded(source, flags, progress, debug) as (loaded, options):
            progress("Compiling and timing")
            options.update(against=against, rounds=rounds)
            result = rewriter.profile(loaded.model, loaded.args, loaded.kwargs, **options)
        if output:
            with drafting(output) as draft:
                draft.write_text(result.to_svg(), encoding="utf-8")
    show(result.to_dict() if as_json else [*_origin(loaded), *result.parts()])


@app.command()
@with_groups
def build(
    *,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write, for rewriter.load.")],
    prove: Annotated[bool, typer.Option(help="Make the calls again from the file, in a new process.")] = True,
    source: Source,
    flags: CompileFlags,
    verbose: Verbose = False,
    debug: Debug = False,
) -> None:
    """Run a warm-up script to its end, or a model file's call, and save the code without the weights."""
    with working(debug) as progress:
        check_destination(output := output.absolute())
        from rewriter.cli import building

        job = building.Job(**given(source), options=flags.options(), debug=debug)
        built = building.build(job, output, prove, progress)
    if built.faults:
        for fault in built.faults:
            complain(fault)
        complain(f"{output} is not written, since it does not serve these calls in a new process; --no-prove writes it")
        raise typer.Exit(1)
    origin = [paragraph(built.origin)] if built.origin else []
    show([*origin, *built.report.parts(verbose), *map(paragraph, built.remarks), printable(f"Wrote {output}")])


@app.command()
@with_groups
def calibrate(
    *,
    script: Annotated[Path, typer.Argument(help="A Python file that defines `pipe` and `requests`.")],
    script_args: Annotated[list[str] | None, typer.Argument(metavar="[-- SCRIPT ARGS]")] = None,
    skip_steps: Annotated[bool, typer.Option("--skip-steps", help="Let some steps be forecast.")] = False,
    output: Annotated[Path, typer.Option("--output", "-o", help="The sheet of pictures.")] = Path("calibration.html"),
    save: Annotated[Path | None, typer.Option(help="Also write the code and the choice, for rewriter.load.")] = None,
    flags: CompileFlags,
    verbose: Verbose = False,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Choose 8 bits and skipped steps under a budget for the pictures, and write a sheet of them."""
    with working(debug, has_spinner=False):
        if flags.max_error is None or not (flags.precision or skip_steps):
            raise RewriteError("give --max-error, with --precision, --skip-steps or both")
        check_destination(output := output.absolute(), [".html"])
        if save:
            check_destination(save := save.absolute())
        from rewriter.cli.sources.requests import pipeline_and_requests

        with blaming(str(script)), pipeline_and_requests(script, script_args or (), save) as (pipe, requests):
            report = rewriter.calibrate(pipe, requests, skip_steps=skip_steps, sheet=output, **flags.options())
            if save:
                rewriter.save(pipe, save)
    written = [printable(f"Wrote {path}") for path in (output, save) if path]
    show(report.to_dict() if as_json else [*report.parts(verbose), *written])


@app.command()
def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove all that is in it.")] = False,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Show the cache of graphs, kernels and their times."""
    with working(debug):
        if clear:
            clear_cache()
        contents = cache_contents()
    title = f"{contents['folder']}: {contents['bytes'] / 1e6:.1f} MB of at most {contents['limit'] / 1e6:.0f} MB"
    rows = [[kind, str(x["entries"]), f"{x['bytes'] / 1e6:.1f}"] for kind, x in contents["kinds"].items()]
    show(contents if as_json else [printable(title), *grid("Entries", ["kind", "entries", "MB"], rows)])


@app.command()
@with_groups
def benchmark(
    *,
    tokens: Annotated[int, typer.Option(min=1, help="Of the picture; 4096 is 1024x1024.")] = 4096,
    blocks: Annotated[int, typer.Option(min=1, help="Qwen-Image has 60.")] = 2,
    heads: Annotated[int, typer.Option(min=1, help="Of 128 channels each.")] = 24,
    dtype: Annotated[str, typer.Option(help="bf16, fp16 or fp32.")] = "bf16",
    rounds: Annotated[int, typer.Option(min=1, help="How often each way is timed.")] = 5,
    output: Annotated[Path, typer.Option("--output", "-o", help="The figures, to send us.")] = Path("benchmark.json"),
    flags: CompileFlags,
    debug: Debug = False,
) -> None:
    """Time Qwen-Image's blocks on this machine: eager, the platform's compiler alone, rewriter, and in 8 bits."""
    with working(debug) as progress:
        check_destination(output := output.absolute(), [".json"])
        from rewriter.benchmark.machine import benchmark

        sizes = {"tokens": tokens, "blocks": blocks, "heads": heads}
        figures = benchmark(sizes, dtype, rounds, progress, **flags.options())
        with drafting(output) as draft:
            draft.write_text(json.dumps(finite(figures), indent=1), encoding="utf-8")
    show([*benchmark_parts(figures), printable(f"Wrote {output}")])


@app.command()
def doctor(
    check: Annotated[bool, typer.Option("--check", help="Run every available kernel against its op.")] = False,
    platform: Annotated[str | None, typer.Option(help="Look at this platform alone.")] = None,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Print each platform's versions and capabilities, and why any is missing."""
    with working(debug) as progress:
        from rewriter.cli.doctor import examine

        progress("Checking kernels" if check else "Probing platforms")
        diagnosis = examine(platform, check=check)
    show(diagnosis.to_dict() if as_json else diagnosis.parts())
    raise typer.Exit(0 if diagnosis.ok else 1)


@contextmanager
def _loaded(
    source: Source, flags: CompileFlags, progress: Callable[[str], None], debug: bool, output: Path | None = None
) -> Iterator[tuple[LoadedModel, dict[str, Any]]]:
    """The model and the API's options. The body runs under the source's autocast, and its errors name the source."""
    options = flags.options()
    progress("Loading the model")
    loaded = load_model(**given(source))
    if output and output.exists() and any(file.exists() and file.samefile(output) for file in loaded.files):
        raise RewriteError(f"{output}: writing it would overwrite one of the model's own files")
    progress("Tracing and matching")
    file, _ = split_name(source.source)
    with blaming(file), loaded.autocast(), nullcontext() if debug else without_logs():
        yield loaded, {**options, "rules": loaded.rules, "passes": loaded.passes}


def _origin(loaded: LoadedModel) -> list[Any]:
    return list(map(paragraph, filter(None, re.split(r"(?<=,) (?=with )", loaded.origin or ""))))


def _by_stage(platform: str, rows: list[dict[str, str]]) -> Iterator[Any]:
    yield printable(f"The passes for {platform}, in the order in which they run")
    for stage, members in groupby(rows, itemgetter("stage")):
        yield heading(stage)
        for row in members:
            yield printable(f"  {row['name']}")
            if row["summary"]:
                yield paragraph(row["summary"], " " * 6, " " * 6)


def _earlier_report(path: Path) -> Any:
    with blaming(str(path)):
        earlier = json.loads(path.read_bytes())
        counts = earlier.get("counts") if isinstance(earlier, dict) else None
        if not isinstance(counts, dict) or not all(isinstance(count, int) for count in counts.values()):
            raise RewriteError("it has no `counts`; make it with `rewriter show-matches --json`")
    return earlier
