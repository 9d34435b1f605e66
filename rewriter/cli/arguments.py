"""The arguments and options that several commands share, each declared once."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from typing import Annotated, Any

from typer import Argument, Option

from rewriter.errors import RewriteError

Verbose = Annotated[bool, Option("--verbose", "-v", help="List every site and every reason.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Debug = Annotated[bool, Option("--debug", help="Print the traceback of an error.")]


@dataclass
class Source:
    """Where the model comes from, as `load_model` takes it."""

    source: Annotated[
        str, Argument(help="A model file, file.py:name, an inference script, or a diffusers folder or Hub id.")
    ]
    script_args: Annotated[
        list[str] | None, Argument(metavar="[-- SCRIPT ARGS]", help="Passed to a script or a model file.")
    ] = None
    module: Annotated[
        str | None,
        Option(help="A pipeline's component, or which of a script's models to take: a class, variable or attribute."),
    ] = None


@dataclass
class SizedSource(Source):
    """A source that may be a diffusers folder, with the sizes of the call to make up for it."""

    size: Annotated[
        str | None, Option(help="The picture size for a diffusers folder, as in 1024x1024 (the default).")
    ] = None
    dtype: Annotated[str | None, Option(help="The dtype for a diffusers folder: bf16 (the default), fp16 or fp32.")] = (
        None
    )
    batch: Annotated[int | None, Option(help="The batch size for a diffusers folder, 1 by default.")] = None
    frames: Annotated[int | None, Option(help="The video's frames for a diffusers folder, 81 by default.")] = None
    padded: Annotated[bool, Option("--padded", help="Give a diffusers folder's model the mask of a padded prompt.")] = (
        False
    )


@dataclass
class OptionalSource(SizedSource):
    source: Annotated[
        str,
        Argument(show_default=False, help="Adds a model file's rules and passes; its device decides --platform auto."),
    ] = ""


@dataclass
class CompileFlags:
    """The options of `optimize` that a command line can give."""

    platform: Annotated[
        str, Option(help="Whose kernels are chosen: auto, cpu, ascend (or npu), cuda, rocm or mps.")
    ] = "auto"
    chip: Annotated[
        str | None, Option(help="The platform's chip. Ascend has duo (or 310P), a2 (910B), a3 (910C) and a5 (950).")
    ] = None
    backend: Annotated[
        str,
        Option(
            help="What compiles the graphs: auto, eager (nothing), inductor, inductor_cudagraphs, mindiesd, torchair, "
            "npu, npugraph_ex, npugraphs, cudagraphs, or another of torch.compile's."
        ),
    ] = "auto"
    disable: Annotated[list[str] | None, Option(help="An op, kernel, rule or pass to leave out. May be repeated.")] = (
        None
    )
    regions: Annotated[
        list[str] | None,
        Option("--region", metavar="NAME", help="A class or path of submodules to compile, or auto. May be repeated."),
    ] = None
    kernels: Annotated[list[str] | None, Option("--kernel", metavar="OP=KERNEL", help="Choose an op's kernel.")] = None
    precision: Annotated[str | None, Option(help="int8 or fp8, for the linears in the blocks.")] = None
    max_error: Annotated[float | None, Option(help="With --precision: the output's largest relative error.")] = None

    def options(self) -> dict[str, Any]:
        """The keywords for the API."""
        options = given(self)
        if self.kernels:
            if not all("=" in choice for choice in self.kernels):
                raise RewriteError("--kernel takes OP=KERNEL, as in attention=plain")
            options["kernels"] = dict(choice.split("=", 1) for choice in self.kernels)
        return options


@dataclass
class PreviewFlags(CompileFlags):
    ranks: Annotated[int | None, Option(min=1, help="Split the tokens among so many ranks, as parallel=True does.")] = (
        None
    )


def given(group: Source | CompileFlags) -> dict[str, Any]:
    """The fields that have a value. The others are left to the API's defaults."""
    return {name: value for name, value in vars(group).items() if value not in (None, [])}


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each dataclass parameter in its place, and gathers their values again for the call."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: x.annotation for name, x in own.items() if is_dataclass(x.annotation)}
    flat: list[inspect.Parameter] = []
    for name, parameter in own.items():
        flat += inspect.signature(groups[name]).parameters.values() if name in groups else [parameter]

    @wraps(command)
    def gathering(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    gathering.__signature__ = inspect.Signature([x.replace(kind=x.KEYWORD_ONLY) for x in flat])  # type: ignore[attr-defined]
    gathering.__annotations__ = {x.name: x.annotation for x in flat}
    return gathering
