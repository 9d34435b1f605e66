"""The `rewriter` command. It exits with 1 when a check fails, and with 2 when it could not be run."""

import atexit
import gc
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

import rewriter
from rewriter.cache.disk import cache_contents, clear_cache
from rewriter.cli.sources import LoadedModel, load_model, split_name
from rewriter.cli.sources.errors import blaming, without_logs
from rewriter.cli.terminal import complain, show, working
from rewriter.errors import RewriteError
from rewriter.reports.files import check_destination, check_export, drafting
from rewriter.reports.losses import losses
from rewriter.reports.table import grid, paragraph, printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Source = Annotated[
    str, typer.Argument(help="A model file, file.py:name, an inference script, or a diffusers folder or Hub id.")
]
ScriptArgs = Annotated[
    list[str] | None, typer.Argument(metavar="[-- SCRIPT ARGS]", help="Passed to a script or a model file.")
]
Module = Annotated[
    str | None,
    typer.Option(help="A pipeline's component, or which of a script's models to take: a class, variable or attribute."),
]
Size = Annotated[
    str | None, typer.Option(help="The picture size for a diffusers folder, as in 1024x1024 (the default).")
]
Dtype = Annotated[str | None, typer.Option(help="The dtype for a diffusers folder: bf16 (the default), fp16 or fp32.")]
Batch = Annotated[int | None, typer.Option(help="The batch size for a diffusers folder, 1 by default.")]
Frames = Annotated[int | None, typer.Option(help="The video's frames for a diffusers folder, 81 by default.")]
Padded = Annotated[bool, typer.Option("--padded", help="Give a diffusers folder's model the mask of a padded prompt.")]
Platform = Annotated[str, typer.Option(help="Whose kernels are chosen: auto, cpu, ascend (or npu), cuda, rocm or mps.")]
Chip = Annotated[
    str | None, typer.Option(help="The platform's chip. Ascend has duo (or 310P), a2 (910B), a3 (910C) and a5 (950).")
]
Backend = Annotated[
    str,
    typer.Option(
        help="What compiles the graphs: auto, eager (nothing), inductor, inductor_cudagraphs, mindiesd, torchair, npu, "
        "npugraph_ex, npugraphs, or another of torch.compile's."
    ),
]
Disable = Annotated[list[str] | None, typer.Option(help="An op, kernel, rule or pass to leave out. May be repeated.")]
Regions = Annotated[
    list[str] | None,
    typer.Option(
        "--region", metavar="NAME", help="A class or path of submodules to compile, or auto. May be repeated."
    ),
]
Kernels = Annotated[list[str] | None, typer.Option("--kernel", metavar="OP=KERNEL", help="Choose an op's kernel.")]
Precision = Annotated[str | None, typer.Option(help="int8 or fp8, for the linears in the blocks.")]
MaxError = Annotated[float | None, typer.Option(help="With --precision: the output's largest relative error.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="List every site and every reason.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Debug = Annotated[bool, typer.Option("--debug", help="Print the traceback of an error.")]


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
def show_matches(
    source: Source,
    script_args: ScriptArgs = None,
    module: Module = None,
    size: Size = None,
    dtype: Dtype = None,
    batch: Batch = None,
    frames: Frames = None,
    padded: Padded = False,
    platform: Platform = "auto",
    chip: Chip = None,
    backend: Backend = "auto",
    disable: Disable = None,
    regions: Regions = None,
    kernels: Kernels = None,
    precision: Precision = None,
    max_error: MaxError = None,
    expect: Annotated[Path | None, typer.Option(help="An earlier --json output. Exit with 1 on a loss.")] = None,
    verbose: Verbose = False,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """List a model's matches with their kernels and source lines, and explain what did not match."""
    with working(debug) as progress:
        earlier = _earlier_report(expect) if expect else {"counts": {}}
        options = _options(platform, chip, backend, disable, regions, kernels, precision, max_error)
        loaded = _load(
            progress, source, module, script_args, size=size, dtype=dtype, batch=batch, frames=frames, padded=padded
        )
        with _calling(loaded, source, debug):
            report = rewriter.find_matches(loaded.model, loaded.args, loaded.kwargs, rules=loaded.rules, **options)
        with blaming(str(expect)):
            lost = losses(earlier, report.to_dict())
    show(report.to_dict() if as_json else [*_origin(loaded), *report.parts(verbose)])
    for loss in lost:
        complain(str(loss))
    raise typer.Exit(1 if lost else 0)


@app.command()
def export(
    source: Source,
    output: Annotated[Path, typer.Option("--output", "-o", help="Ends in .html, .svg, .py, .json or .onnx.")],
    script_args: ScriptArgs = None,
    stage: Annotated[
        str,
        typer.Option(
            help="captured, normalized, recognized, fused (one node for each op) or lowered (with fusions and kernels)."
        ),
    ] = "fused",
    measure: Annotated[
        bool, typer.Option("--measure", help="Add the errors that verify finds; needs weights.")
    ] = False,
    module: Module = None,
    size: Size = None,
    dtype: Dtype = None,
    batch: Batch = None,
    frames: Frames = None,
    padded: Padded = False,
    platform: Platform = "auto",
    chip: Chip = None,
    backend: Backend = "auto",
    disable: Disable = None,
    regions: Regions = None,
    kernels: Kernels = None,
    precision: Precision = None,
    max_error: MaxError = None,
    debug: Debug = False,
) -> None:
    """Write the rewritten graphs as a page, a picture, code, data or an ONNX model."""
    with working(debug) as progress:
        check_export(output, stage)
        output, options = (
            output.absolute(),
            _options(platform, chip, backend, disable, regions, kernels, precision, max_error),
        )
        loaded = _load(
            progress, source, module, script_args, size=size, dtype=dtype, batch=batch, frames=frames, padded=padded
        )
        _spare_the_models_files(loaded, output)
        with _calling(loaded, source, debug):
            remarks = rewriter.export(
                loaded.model,
                output,
                loaded.args,
                loaded.kwargs,
                stage=stage,
                measure=measure,
                rules=loaded.rules,
                **options,
            )
    show([*_origin(loaded), printable(f"Wrote {output}"), *map(paragraph, remarks)])


@app.command()
def verify(
    source: Source,
    script_args: ScriptArgs = None,
    module: Module = None,
    size: Size = None,
    dtype: Dtype = None,
    batch: Batch = None,
    frames: Frames = None,
    padded: Padded = False,
    platform: Platform = "auto",
    chip: Chip = None,
    backend: Backend = "auto",
    disable: Disable = None,
    regions: Regions = None,
    kernels: Kernels = None,
    precision: Precision = None,
    max_error: MaxError = None,
    verbose: Verbose = False,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Measure the error of every rewritten site on its real activations, and name the first at fault."""
    with working(debug) as progress:
        options = _options(platform, chip, backend, disable, regions, kernels, precision, max_error)
        loaded = _load(
            progress, source, module, script_args, size=size, dtype=dtype, batch=batch, frames=frames, padded=padded
        )
        progress("Running each site three ways")
        with _calling(loaded, source, debug):
            result = rewriter.verify(loaded.model, loaded.args, loaded.kwargs, rules=loaded.rules, **options)
    show(result.to_dict() if as_json else [*_origin(loaded), *result.parts(verbose)])
    raise typer.Exit(0 if result.ok else 1)


@app.command()
def profile(
    source: Source,
    script_args: ScriptArgs = None,
    against: Annotated[str | None, typer.Option(help="`compile` adds torch.compile to the comparison.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="How often each variant is timed.")] = 5,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="An .svg file to draw the chart in.")] = None,
    module: Module = None,
    platform: Platform = "auto",
    chip: Chip = None,
    backend: Backend = "auto",
    disable: Disable = None,
    regions: Regions = None,
    kernels: Kernels = None,
    precision: Precision = None,
    max_error: MaxError = None,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Time the model before and after, as a whole and op by op."""
    with working(debug) as progress:
        if output:
            check_destination(output := output.absolute(), [".svg"])
        options = _options(platform, chip, backend, disable, regions, kernels, precision, max_error)
        options.update(against=against, rounds=rounds)
        loaded = _load(progress, source, module, script_args)
        progress("Compiling and timing")
        with _calling(loaded, source, debug):
            result = rewriter.profile(loaded.model, loaded.args, loaded.kwargs, rules=loaded.rules, **options)
        if output:
            with drafting(output) as draft:
                draft.write_text(result.to_svg(), encoding="utf-8")
    show(result.to_dict() if as_json else [*_origin(loaded), *result.parts()])


@app.command()
def build(
    source: Source,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write, for rewriter.load.")],
    script_args: ScriptArgs = None,
    module: Module = None,
    platform: Platform = "auto",
    chip: Chip = None,
    backend: Backend = "auto",
    disable: Disable = None,
    regions: Regions = None,
    kernels: Kernels = None,
    precision: Precision = None,
    max_error: MaxError = None,
    verbose: Verbose = False,
    debug: Debug = False,
) -> None:
    """Compile the model for its example call, and save the code without the weights."""
    with working(debug) as progress:
        check_destination(output := output.absolute())
        options = _options(platform, chip, backend, disable, regions, kernels, precision, max_error)
        loaded = _load(progress, source, module, script_args)
        _spare_the_models_files(loaded, output)
        from rewriter.api import build_file

        progress("Compiling")
        with _calling(loaded, source, debug):
            report = build_file(loaded.model, output, loaded.args, loaded.kwargs, rules=loaded.rules, **options)
    show([*_origin(loaded), *report.parts(verbose), printable(f"Wrote {output}")])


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


def _options(
    platform: str,
    chip: str | None,
    backend: str,
    disable: list[str] | None,
    regions: list[str] | None,
    kernels: list[str] | None,
    precision: str | None,
    max_error: float | None,
) -> dict[str, Any]:
    if not all("=" in choice for choice in kernels or ()):
        raise RewriteError("--kernel takes OP=KERNEL, as in attention=plain")
    chosen = dict(choice.split("=", 1) for choice in kernels or ())
    options: dict[str, Any] = {"platform": platform, "chip": chip, "backend": backend, "disable": disable or ()}
    options |= {"kernels": chosen, "precision": precision, "max_error": max_error}
    return {**options, "regions": regions} if regions else options


def _load(
    progress: Callable[[str], None], source: str, module: str | None, script_args: list[str] | None, **sizes: Any
) -> LoadedModel:
    progress("Loading the model")
    loaded = load_model(source, module=module, script_args=script_args or (), **sizes)
    progress("Tracing and matching")
    return loaded


@contextmanager
def _calling(loaded: LoadedModel, source: str, debug: bool) -> Iterator[None]:
    file, _ = split_name(source)
    with blaming(file), loaded.autocast(), nullcontext() if debug else without_logs():
        yield


def _spare_the_models_files(loaded: LoadedModel, output: Path) -> None:
    if output.exists() and any(file.exists() and file.samefile(output) for file in loaded.files):
        raise RewriteError(f"{output}: writing it would overwrite one of the model's own files")


def _origin(loaded: LoadedModel) -> list[Any]:
    return list(map(paragraph, filter(None, re.split(r"(?<=,) (?=with )", loaded.origin or ""))))


def _earlier_report(path: Path) -> Any:
    with blaming(str(path)):
        earlier = json.loads(path.read_bytes())
        counts = earlier.get("counts") if isinstance(earlier, dict) else None
        if not isinstance(counts, dict) or not all(isinstance(count, int) for count in counts.values()):
            raise RewriteError("it has no `counts`; make it with `rewriter show-matches --json`")
    return earlier
