"""The format of an optimized model that is saved whole, as by `torch.save(model)`.

Such a file names one thing of ours, `rewriter._revive`, so that our classes are free to move. Version 1 named Session,
Region, Options and RegionLog by their modules, and those names have to stay, as do those of the public classes that a
user's rule may hold.
"""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from rewriter.errors import RewriteError

VERSION = 2
_CLASSES = {
    "session": "rewriter.capture.session:Session",
    "region": "rewriter.capture.region:Region",
    **dict.fromkeys(["begin step", "end step"], "rewriter.plan.pickles:_Hook"),
    "overseer": "rewriter.capture.overseer:Overseer",
    "options": "rewriter.options:Options",
    "kernel": "rewriter.engine.kernel:Kernel",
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


class _Hook:
    """Format 2 may hold these, which now have nothing to do. Their session removes them."""

    def __call__(self, *args: Any) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return saved_as("end step")


_revive.__module__ = "rewriter"
