"""Builds a diffusers transformer on the meta device from its config alone, so that no weights are read."""

import json
import re
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch

from rewriter.cli.sources.errors import SourceError
from rewriter.cli.sources.loaded_model import LoadedModel
from rewriter.cli.sources.made_up_inputs import DTYPE, INPUTS, PIXELS_PER_TOKEN

DEFAULT_SIZE = "1024x1024"
_CONFIGS = ("transformer/config.json", "config.json")  # in a pipeline's folder, and in the model's own
_NO_CONFIG = f"it has no {' or '.join(_CONFIGS)}"


def load(source: str, size: str | None) -> LoadedModel:
    width, height = _pixels(size or DEFAULT_SIZE)
    diffusers = _diffusers()
    file = _local_config(Path(source)) if Path(source).exists() else _hub_config(source)
    config = json.loads(file.read_bytes())
    kind = config.get("_class_name") if isinstance(config, dict) else None
    if kind not in INPUTS:
        raise SourceError(
            f"inputs can be made up for {', '.join(INPUTS)}, but not for {kind or 'a config with no _class_name'}; "
            "write a model file that defines `model` and `example_inputs`"
        )
    model_class = getattr(diffusers, kind)
    with torch.device("meta"):
        model = torch.nn.Module.to(model_class.from_config(config), DTYPE).eval()  # diffusers' own `to` warns
        inputs = INPUTS[kind](model.config, height, width)
    origin = f"Built {kind} without weights, with inputs for {width}x{height}"
    return LoadedModel(model, (), inputs, files=[file.absolute()], origin=origin)


def _pixels(size: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)[xX](\d+)", size)
    if not found or min(map(int, found.groups())) < PIXELS_PER_TOKEN:
        raise SourceError(f"--size takes WIDTHxHEIGHT, each {PIXELS_PER_TOKEN} pixels or more, not {size!r}")
    return int(found[1]), int(found[2])


def _diffusers() -> ModuleType:
    try:
        return import_module("diffusers")
    except ModuleNotFoundError as error:
        raise SourceError("a folder or Hub id needs diffusers: pip install diffusers") from error


def _local_config(path: Path) -> Path:
    for file in [path, *(path / name for name in _CONFIGS)]:
        if file.is_file():
            return file
    raise SourceError(_NO_CONFIG)


def _hub_config(repository: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

    cause = _NO_CONFIG
    for name in _CONFIGS:
        try:
            return Path(hf_hub_download(repository, name))
        except LocalEntryNotFoundError:
            cause = "the Hub cannot be reached"
        except EntryNotFoundError:
            continue
        except HfHubHTTPError as error:
            cause = f"the Hub answers {error.response.status_code} (a gated model needs `hf auth login`)"
            break
    raise SourceError(f"this folder does not exist, and as a Hub id, {cause}")
