"""Makes up the inputs of one call of a diffusers model, from its config and the names of its `forward`'s parameters."""

import inspect
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import torch

from rewriter.cli.sources import makers
from rewriter.cli.sources.call import TABLES, Call
from rewriter.cli.sources.errors import WRITE_A_MODEL_FILE
from rewriter.cli.sources.request import Request
from rewriter.errors import RewriteError

_SIDE = 1024
_FRAMES = 81
_PIXELS_PER_LATENT = 8  # along a side
_PIXELS_PER_TOKEN = 16  # a packed token is a patch of 2 by 2 latents
_FILLS: dict[str, Any] = {"normal": torch.randn, "uniform": torch.rand, "zeros": torch.zeros, "ones": torch.ones}

Recipe = Mapping[str, Any] | None  # of one input, in the form that diffusers.json explains


@dataclass(frozen=True)
class Deviation:
    """How the pipeline of a model class departs from the usual: an entry of "classes" in diffusers.json."""

    layout: str = ""  # see Call.layout; by default it follows from the class's name and parameters
    shrink: int = 0  # pixels along a latent's side; by default it follows from the layout
    shrink_by_channels: Mapping[str, int] = field(default_factory=dict)  # where `out_channels` tells the VAE
    frame_shrink: int = 4
    pads_frames: bool = False  # to whole patches of `patch_size_t`
    text_tokens: int | str = 512  # or the config's key for it
    mask: str = ""  # the parameter that tells of padding, where its name is not one of the usual ones
    needs_mask: bool = False  # even with no padding, though the parameter has a default
    has_own_size: bool = False  # the config's `sample_size` is the default, since its positions may go no further
    inputs: Mapping[str, Recipe] = field(default_factory=dict)
    note: str = ""


def plan_call(model: Any, request: Request) -> tuple[Call, str]:
    """The sizes of the call, and what they stand for, in words."""
    kind, deviation, config = type(model).__name__, _deviation(model), model.config
    is_packed = not _parameters(model).keys().isdisjoint(["img_ids", "img_shapes"])
    is_video = "3D" in kind
    if request.frames and not is_video:
        raise RewriteError(f"{kind} makes pictures, so it does not take --frames")
    if request.padded and not padding_mask_of(model):
        raise RewriteError(f"{kind} takes no padding mask, so it does not take --padded")
    layout = deviation.layout or ("BLC" if is_packed else "BCFHW" if is_video else "BCHW")
    shrink = deviation.shrink_by_channels.get(str(config.get("out_channels")), deviation.shrink)
    shrink = shrink or (_PIXELS_PER_TOKEN if "L" in layout else _PIXELS_PER_LATENT)
    side = config.sample_size * shrink if deviation.has_own_size else _SIDE
    width, height = request.pixels() or (side, side)
    if min(width, height) < shrink:
        raise RewriteError(f"{kind} needs a --size of {shrink} pixels or more along each side")
    most = (config["max_size"][0] - 1) * deviation.frame_shrink + 1 if config.get("max_size") else _FRAMES
    frames = request.frames or (config.get("video_length", min(_FRAMES, most)) if is_video else 1)
    latent_frames = (frames - 1) // deviation.frame_shrink + 1
    if deviation.pads_frames:
        latent_frames += -latent_frames % (config.get("patch_size_t") or 1)
    call = Call(
        model,
        layout,
        batch=request.batch or 1,
        frames=latent_frames,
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


def inputs_for(call: Call, own_makers: Mapping[str, Callable[[Call], Any]] | None = None) -> dict[str, Any]:
    """Keywords for the model. They are on the default device, and have valid values unless that is the meta device."""
    deviation, mask = _deviation(call.model), padding_mask_of(call.model)
    masks = {name: {"maker": "text_mask"} for name in (mask, *TABLES["padding_masks"])}
    recipes = {**masks, **TABLES["inputs"], **deviation.inputs}
    inputs = {}
    for name, parameter in _parameters(call.model).items():
        is_required = parameter.default is parameter.empty
        if name == mask and not (call.is_padded or is_required or deviation.needs_mask):
            continue
        if own_makers and name in own_makers:
            value = own_makers[name](call)
        elif is_required and name not in recipes:
            raise RewriteError(f"`{name}` cannot be made up for {type(call.model).__name__}; {WRITE_A_MODEL_FILE}")
        else:
            value = _make(recipes.get(name), call)
        if value is not None or is_required:
            inputs[name] = value
    return inputs


def padding_mask_of(model: Any) -> str:
    """The parameter that tells the model of a prompt's padding, or an empty string."""
    usual = (name for name in TABLES["padding_masks"] if name in _parameters(model))
    return _deviation(model).mask or next(usual, "")


def _make(recipe: Recipe, call: Call) -> Any:
    if recipe is None:
        return None
    if "when" in recipe and not (getattr(call, recipe["when"], None) or call.option(recipe["when"])):
        return _make(recipe.get("otherwise"), call)
    if "maker" in recipe:
        return getattr(makers, recipe["maker"])(call)
    if "value" in recipe:
        return _resolved(recipe["value"], call)
    shape = [_resolved(size, call) for size in recipe["shape"]]
    dtype = getattr(torch, recipe["dtype"]) if "dtype" in recipe else call.dtype
    return _FILLS[recipe.get("fill", "normal")](shape, dtype=dtype, device=recipe.get("device"))


def _resolved(value: Any, call: Call) -> Any:
    """A string names a size of the call or a key of the config."""
    return (getattr(call, value, None) or call.setting(value)) if isinstance(value, str) else copy(value)


def _deviation(model: Any) -> Deviation:
    return Deviation(**TABLES["classes"].get(type(model).__name__, {}))


def _parameters(model: Any) -> dict[str, inspect.Parameter]:
    every = inspect.signature(model.forward).parameters
    return {name: x for name, x in every.items() if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
