"""The models in a pipeline. A model that is given by itself is one component, with no name."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from rewriter.errors import unknown

ALL = "all"
Components = dict[str, nn.Module]
Choice = str | Iterable[str] | None
_FIRST = ("transformer", "unet", "dit")
_DENOISER = re.compile(r"(\w+_)?(transformer|unet|dit|controlnets?|prior)(_?\d+)?(\.\d+)?")


def components_of(model: Any) -> Components:
    """The denoisers come first, and the main one before the others."""
    if isinstance(model, nn.Module):
        return {"": model}
    attributes = {**{name: getattr(model, name, None) for name in _FIRST}, **getattr(model, "__dict__", {})}
    found = dict(named for name, x in attributes.items() if not name.startswith("_") for named in _modules(name, x))
    if not found or isinstance(model, type):
        raise TypeError(f"expected a torch.nn.Module or a pipeline that holds one, not {type(model).__name__}")
    order = sorted(found, key=lambda name: (not is_denoiser(name), not name.startswith(_FIRST)))
    names: dict[nn.Module, str] = {}
    for name in order:
        names.setdefault(found[name], name)  # one module may have two names
    return {name: module for module, name in names.items()}


def _modules(name: str, x: Any) -> Iterator[tuple[str, nn.Module]]:
    members = [(f"{name}.{index}", item) for index, item in enumerate(x)] if type(x) in (list, tuple) else [(name, x)]
    return ((path, member) for path, member in members if isinstance(member, nn.Module))


def is_denoiser(name: str) -> bool:
    return not name or bool(_DENOISER.fullmatch(name))


def is_main_denoiser(name: str) -> bool:
    """A ControlNet only assists one."""
    return bool(name) and is_denoiser(name) and "controlnet" not in name


def chosen(model: Any, choice: Choice = None) -> Components:
    """By default the denoisers."""
    every = components_of(model)
    if choice is None:
        if not (names := list(filter(is_denoiser, every))):
            raise TypeError(f"{type(model).__name__} holds no denoiser; name `components` among {', '.join(every)}")
    elif (names := [choice] if isinstance(choice, str) else list(choice)) == [ALL]:
        return every
    elif not names:
        raise ValueError("`components` names none")
    elif "" in every:
        raise ValueError(f"`components` is for a pipeline, and {type(model).__name__} is a single model")
    wanted = [module for name in names for module in _called(name, model, every)]
    return {name: module for name, module in every.items() if module in wanted}


def _called(name: str, model: Any, every: Components) -> list[nn.Module]:
    """A name may also be a module's second one, or that of a list."""
    if found := [every[name]] if name in every else [x for _, x in _modules(name, getattr(model, name, ""))]:
        return found
    if getattr(model, name, "") is None:
        raise ValueError(f"`{name}` is None in this pipeline, which has {', '.join(every)}")
    raise unknown("component", name, every)


def module_of(model: Any, choice: Choice = None) -> nn.Module:
    """The one that a call's arguments are for."""
    return next(iter(chosen(model, choice).values()))


def is_a_model(x: Any) -> bool:
    try:
        return bool(chosen(x))
    except TypeError:
        return False
