"""Builds a diffusers denoiser on the meta device from its config alone, so that no weights are read."""

from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from rewriter.cli.sources.config_file import mistyped, read_config
from rewriter.cli.sources.config_search import CONFIG, find_config
from rewriter.cli.sources.errors import WRITE_A_MODEL_FILE, SourceError
from rewriter.cli.sources.loaded_model import LoadedModel
from rewriter.cli.sources.made_up_inputs import inputs_for, plan_call
from rewriter.cli.sources.refusals import require_previewable
from rewriter.cli.sources.request import Request
from rewriter.errors import summary


def load(source: str, component: str | None, request: Request) -> LoadedModel:
    diffusers = _diffusers()
    file, component, others = find_config(source, component)
    label = f"{component}/{CONFIG}".lstrip("/")
    config = read_config(file, label)
    model_class = _class_named(config["_class_name"], diffusers)
    require_previewable(model_class, padded=request.padded)
    if fault := next(mistyped(config, model_class, strictly=False), None):
        raise SourceError(f"in {label}, {fault}")
    try:
        with torch.device("meta"):
            dtype = getattr(torch, request.dtype_name())
            model = torch.nn.Module.to(model_class.from_config(config), dtype).eval()  # diffusers' own `to` warns
            call, sizes = plan_call(model, request)
            inputs = inputs_for(call)
    except SourceError:
        raise
    except Exception as error:
        faults = "; ".join(mistyped(config, model_class, strictly=True))
        cause = f"in {label}, {faults}" if faults else f"{label} gives no {model_class.__name__}: {summary(error)}"
        raise SourceError(cause) from error
    origin = f"BackendCode {type(model).__name__} without weights, with inputs for {sizes}"
    if others:
        origin += f". That is {component or 'its own model'}; --module also takes {', '.join(others)}"
    return LoadedModel(model, (), inputs, files=[file.absolute()], origin=origin)


def _diffusers() -> ModuleType:
    try:
        return import_module("diffusers")
    except ModuleNotFoundError as error:
        raise SourceError("a folder or Hub id needs diffusers: pip install diffusers") from error


def _class_named(kind: str, diffusers: ModuleType) -> Any:
    found = getattr(diffusers, kind, None) or getattr(import_module("diffusers.models.transformers"), kind, None)
    if not isinstance(found, type):
        raise SourceError(f"diffusers {diffusers.__version__} has no {kind}; upgrade it, or {WRITE_A_MODEL_FILE}")
    return found
