"""A model and one call of it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class LoadedModel:
    model: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    rules: Sequence[Any] = ()  # the user's own, from a model file's `rules`
    passes: Sequence[Any] = ()  # and from its `passes`
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext  # the script's; call the model inside it
    files: Sequence[Path] = ()  # what it was read from
    origin: str = ""  # what was chosen for the user, if anything was
    assumptions: Sequence[str] = ()  # how the model differs from the one that the source describes; `origin` tells too
    component: str = ""  # its name in the model file's pipeline
