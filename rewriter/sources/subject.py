"""A model and one call of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Subject:
    model: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    rules: Sequence[Any] = ()  # the user's own, from a model file's `rules`
