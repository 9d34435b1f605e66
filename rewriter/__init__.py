"""Rewrites an unmodified PyTorch model into a platform's fused kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rewriter.errors import RewriteError, RewriteWarning
from rewriter.stored.pickles import register_moved_modules

if TYPE_CHECKING:
    from rewriter.api import export, find_matches, load, optimize, profile, report, restore, save, verify
    from rewriter.calibrating import calibrate
    from rewriter.cli.sources import load_model
    from rewriter.platforms.registry import register_platform
    from rewriter.reports.report import Report

__version__ = "0.1.0"
__all__ = [
    "Report",
    "RewriteError",
    "RewriteWarning",
    "calibrate",
    "export",
    "find_matches",
    "load",
    "load_model",
    "optimize",
    "profile",
    "register_platform",
    "report",
    "restore",
    "save",
    "verify",
]

# Loaded at first use, because torch's compiler stack takes seconds to import.
_HOMES = {
    **dict.fromkeys(
        ["export", "find_matches", "load", "optimize", "profile", "report", "restore", "save", "verify"], "api"
    ),
    "Report": "reports.report",
    "calibrate": "calibrating",
    "load_model": "cli.sources",
    "register_platform": "platforms.registry",
    "_revive": "stored.pickles",  # saved models name it
}

register_moved_modules()


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("rewriter.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'rewriter' has no attribute {name!r}")
    return getattr(import_module(f"rewriter.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
