"""The format of an optimized model that is saved whole, as by `torch.save(model)`.

Format 2 names one thing of ours, `rewriter._revive`, so that our classes are free to move. Format 1 named them by their
modules, and so does either format for the patterns and passes that an instance of a user's rule may hold.
"""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from rewriter.errors import RewriteError

VERSION = 2
_CLASSES = {
    "session": "rewriter.runtime.session:Session",
    "region": "rewriter.runtime.region:Region",
    "overseer": "rewriter.runtime.model_call:ModelCall",
    "options": "rewriter.options:Options",
    "kernel": "rewriter.ir.kernel:Kernel",
    **dict.fromkeys(["begin step", "end step"], f"{__name__}:_Hook"),
}
_FUSED_OPS = ("chosen_norm", "chosen_residual", "joint_rope", "norm_rope", "norm_rope_qkv", "residual_norm")
_MOVED = {
    **{f"rewriter.ops.fused.{name}": "rewriter.ops.fused" for name in _FUSED_OPS},
    "rewriter.capture": __name__,
    "rewriter.capture.region": "rewriter.runtime.region",
    "rewriter.capture.session": "rewriter.runtime.session",
    "rewriter.engine": __name__,
    "rewriter.engine.log": __name__,
    **{f"rewriter.engine.{name}": "rewriter.ir.passes" for name in ("manager", "stages")},
    **{
        f"rewriter.engine.{name}": f"rewriter.ir.{name}" for name in ("kernel", "nodes", "pattern", "rule", "spellings")
    },
}


def saved_as(kind: str, state: Mapping[str, Any] | None = None) -> tuple[Any, ...]:
    """For `__reduce__`. The state comes after the object, because it may lead back to it through the model."""
    return _revive, (VERSION, kind), state


def _revive(version: int, kind: str) -> Any:
    if version > VERSION:
        raise RewriteError(
            f"this model was saved in format {version} by a newer rewriter; this one reads up to {VERSION}"
        )
    return object.__new__(resolve_name(_CLASSES[kind]))


_revive.__module__ = "rewriter"


def register_moved_modules() -> None:
    """Lets pickle find them under their old names. Nothing is imported until it asks for a member."""
    for old, new in _MOVED.items():
        sys.modules[old] = module = ModuleType(old)
        vars(module)["__getattr__"] = partial(_member, new)


def _member(module: str, name: str) -> Callable[..., Any]:
    if name.startswith("__"):  # `inspect` asks every module for its file
        raise AttributeError(name)
    return getattr(import_module(module), name)


def region_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """A Region's, from any format."""
    return {"is_block": not state.get("is_extra"), **state}


def session_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """A Session's, from any format. It takes the hooks of earlier ones off the model."""
    for hook in state.get("_hooks", ()):
        hook.remove()
    return {"callers": state.get("glue"), "overseer": None, "precision": None, "hosted": (), **state}


class RegionLog:
    """Format 1 holds an empty one for each region."""


class _Hook:
    """Format 2 may hold these, which have nothing to do any more."""

    def __call__(self, *args: Any) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return saved_as("end step")
