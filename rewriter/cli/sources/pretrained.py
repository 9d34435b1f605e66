"""Builds a diffusers denoiser on the meta device from its config alone, so that no weights are read."""

import inspect
import re
from collections.abc import Mapping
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

_WAN_KEYS = ("dim", "in_dim", "num_heads")


def load(source: str, component: str | None, request: Request) -> LoadedModel:
    try:
        diffusers = import_module("diffusers")
    except ModuleNotFoundError as error:
        raise RewriteError("a folder or Hub id needs diffusers: pip install diffusers") from error
    file, component, others = find_config(source, component)
    label = f"{component}/{CONFIG}".lstrip("/")
    config = read_config(file, label)
    kind = config["_class_name"]
    model_class = _class_of(config, label, diffusers)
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
    assumptions = _unquantized(config, request)
    origin = ". Note: ".join([origin, *assumptions])
    return LoadedModel(model, (), inputs, files=[file.absolute()], origin=origin, assumptions=assumptions)


def _class_of(config: Mapping[str, Any], label: str, diffusers: ModuleType) -> Any:
    """Any code that builds on diffusers' ModelMixin writes such a config, so the class need not be one of diffusers."""
    kind, version = config["_class_name"], diffusers.__version__
    found = getattr(diffusers, kind, None) or getattr(import_module("diffusers.models.transformers"), kind, None)
    taken = inspect.signature(found).parameters if isinstance(found, type) else ()
    own_code = f"give a script that runs it, or {WRITE_A_MODEL_FILE}"
    # Some forks of Wan name diffusers' class, which would pass over these keys and build its default model.
    if kind == "WanModel" or all(key in config and key not in taken for key in _WAN_KEYS):
        port = "For diffusers' port, which is other code, give the folder or Hub id whose name ends in -Diffusers"
        raise RewriteError(f"{label} is in Wan's own format, which only the model's own code reads; {own_code}. {port}")
    if isinstance(found, type):
        return found
    if () < _release(saved := config.get("_diffusers_version")) < _release(version):
        cause = f"diffusers {version} has no {kind}, and {label} dates from {saved}"
        raise RewriteError(f"{cause}, so the class is likely in the model's own code; {own_code}")
    raise RewriteError(f"diffusers {version} has no {kind}; upgrade it, or if the class is not diffusers', {own_code}")


def _release(version: object) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", str(version))[:3]))


def _unquantized(config: Mapping[str, Any], request: Request) -> list[str]:
    """diffusers quantizes as it loads the weights, and `from_config` drops the key."""
    if not (settings := config.get("quantization_config")):
        return []
    method = f" ({settings['quant_method']})" if isinstance(settings, dict) and settings.get("quant_method") else ""
    return [
        f"the config's quantization_config{method} is not applied, so the linears are in {request.dtype_name()}; "
        "quantized ones match differently, and need a script or a model file that loads them"
    ]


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
