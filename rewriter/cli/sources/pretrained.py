"""Builds a diffusers denoiser on the meta device from its config alone, so that no weights are read."""

from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from rewriter.cli.sources.call import TABLES
from rewriter.cli.sources.config import CONFIG, find_config, mistyped, read_config
from rewriter.cli.sources.errors import WRITE_A_MODEL_FILE
from rewriter.cli.sources.inputs import inputs_for, plan_call
from rewriter.cli.sources.loaded_model import LoadedModel
from rewriter.cli.sources.request import Request
from rewriter.errors import RewriteError, summary


def load(source: str, component: str | None, request: Request) -> LoadedModel:
    try:
        diffusers = import_module("diffusers")
    except ModuleNotFoundError as error:
        raise RewriteError("a folder or Hub id needs diffusers: pip install diffusers") from error
    file, component, others = find_config(source, component)
    label = f"{component}/{CONFIG}".lstrip("/")
    config = read_config(file, label)
    kind = config["_class_name"]
    model_class = _class_named(kind, diffusers)
    if reason := _refusal(model_class, request):
        raise RewriteError(f"{kind} cannot be previewed from a config: {reason}; {WRITE_A_MODEL_FILE}")
    if fault := next(mistyped(config, model_class, strictly=False), None):
        raise RewriteError(f"in {label}, {fault}")
    try:
        with torch.device("meta"):
            dtype = getattr(torch, request.dtype_name())
            model = torch.nn.Module.to(model_class.from_config(config), dtype).eval()  # diffusers' own `to` warns
            call, sizes = plan_call(model, request)
            inputs = inputs_for(call)
    except RewriteError:
        raise
    except Exception as error:
        faults = "; ".join(mistyped(config, model_class, strictly=True))
        cause = f"in {label}, {faults}" if faults else f"{label} gives no {kind}: {summary(error)}"
        raise RewriteError(cause) from error
    origin = f"Built {type(model).__name__} without weights, with inputs for {sizes}"
    if others:
        origin += f". That is {component or 'its own model'}; --module also takes {', '.join(others)}"
    return LoadedModel(model, (), inputs, files=[file.absolute()], origin=origin)


def _class_named(kind: str, diffusers: ModuleType) -> Any:
    found = getattr(diffusers, kind, None) or getattr(import_module("diffusers.models.transformers"), kind, None)
    if not isinstance(found, type):
        raise RewriteError(f"diffusers {diffusers.__version__} has no {kind}; upgrade it, or {WRITE_A_MODEL_FILE}")
    return found


def _refusal(model_class: type, request: Request) -> str | None:
    """Why the class cannot be previewed, if it cannot."""
    kind = model_class.__name__
    for refusal in TABLES["refusals"]:
        if kind in refusal["classes"] and (request.padded or not refusal.get("only_if_padded")):
            return refusal["reason"]
    is_denoiser = kind == "UNet2DConditionModel" or model_class.__module__.startswith("diffusers.models.transformers.")
    if not is_denoiser or kind in TABLES["not_denoisers"]:
        return "inputs are made up only for transformers and 2D UNets that denoise a picture or a video"
    return None
