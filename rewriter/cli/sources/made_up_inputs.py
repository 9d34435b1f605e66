"""Makes up the inputs of one call of a diffusers model, from its config and the names of its `forward`'s parameters."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from rewriter.cli.sources.conventions import MAKERS, PADDING_MASKS
from rewriter.cli.sources.deviations import DEVIATIONS, Deviation
from rewriter.cli.sources.errors import WRITE_A_MODEL_FILE, SourceError
from rewriter.cli.sources.made_up_call import Call, Maker
from rewriter.cli.sources.request import Request

_SIDE = 1024
_FRAMES = 81
_PIXELS_PER_LATENT = 8  # along a side
_PIXELS_PER_TOKEN = 16  # a packed token is a patch of 2 by 2 latents


def plan_call(model: Any, request: Request) -> tuple[Call, str]:
    """The sizes of the call, and what they stand for, in words."""
    kind, deviation, config = type(model).__name__, _deviation(model), model.config
    is_packed = not _parameters(model).keys().isdisjoint(["img_ids", "img_shapes"])
    is_video = "3D" in kind
    if request.frames and not is_video:
        raise SourceError(f"{kind} makes pictures, so it does not take --frames")
    if request.padded and not padding_mask_of(model):
        raise SourceError(f"{kind} takes no padding mask, so it does not take --padded")
    layout = deviation.layout or ("BLC" if is_packed else "BCFHW" if is_video else "BCHW")
    shrink = deviation.shrink(config) if callable(deviation.shrink) else deviation.shrink
    shrink = shrink or (_PIXELS_PER_TOKEN if "L" in layout else _PIXELS_PER_LATENT)
    side = config.sample_size * shrink if deviation.has_own_size else _SIDE
    width, height = request.pixels() or (side, side)
    if min(width, height) < shrink:
        raise SourceError(f"{kind} needs a --size of {shrink} pixels or more along each side")
    most = (config["max_size"][0] - 1) * deviation.frame_shrink + 1 if config.get("max_size") else _FRAMES
    frames = request.frames or (config.get("video_length", min(_FRAMES, most)) if is_video else 1)
    call = Call(
        model,
        layout,
        batch=request.batch or 1,
        frames=(frames - 1) // deviation.frame_shrink + 1,
        rows=height // shrink,
        columns=width // shrink,
        text_tokens=config[deviation.text_tokens] if isinstance(deviation.text_tokens, str) else deviation.text_tokens,
        is_padded=request.padded,
        dtype=getattr(torch, request.dtype_name()),
    )
    words = [
        f"{width}x{height}",
        f"{frames} frames" if is_video else "",
        f"a batch of {call.batch}" if call.batch > 1 else "",
        "a padded prompt" if call.is_padded else "",
    ]
    return call, f"{', '.join(filter(None, words))} in {request.dtype_name()}"


def inputs_for(call: Call, own_makers: Mapping[str, Maker] | None = None) -> dict[str, Any]:
    """Keywords for the model. They are on the default device, and have valid values unless that is the meta device."""
    mask = padding_mask_of(call.model)
    special = {**_deviation(call.model).makers, **(own_makers or {})}
    makers = {mask: Call.text_mask, **MAKERS, **special}
    inputs = {}
    for name, parameter in _parameters(call.model).items():
        is_required = parameter.default is parameter.empty
        if is_required and name not in makers:
            kind = type(call.model).__name__
            raise SourceError(f"`{name}` cannot be made up for {kind}; {WRITE_A_MODEL_FILE}")
        is_idle_mask = name == mask and not (call.is_padded or is_required or _deviation(call.model).needs_mask)
        value = makers[name](call) if name in makers and not is_idle_mask else None
        if value is not None or is_required:
            inputs[name] = value
    return inputs


def padding_mask_of(model: Any) -> str:
    """The parameter that tells the model of a prompt's padding, or an empty string."""
    return _deviation(model).mask or next((name for name in PADDING_MASKS if name in _parameters(model)), "")


def _deviation(model: Any) -> Deviation:
    return DEVIATIONS.get(type(model).__name__, Deviation())


def _parameters(model: Any) -> dict[str, inspect.Parameter]:
    every = inspect.signature(model.forward).parameters
    return {name: x for name, x in every.items() if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
