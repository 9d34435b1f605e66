"""Rewrites an unmodified PyTorch model into a platform's fused kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rewriter.errors import RewriteError, RewriteWarning

if TYPE_CHECKING:
    from rewriter.api import find_matches, optimize, report, restore
    from rewriter.review.report import Report

__all__ = ["Report", "RewriteError", "RewriteWarning", "find_matches", "optimize", "report", "restore"]

# Loaded at first use, because torch's compiler stack takes seconds to import.
_HOMES = {
    "Report": "rewriter.review.report",
    "find_matches": "rewriter.api",
    "optimize": "rewriter.api",
    "report": "rewriter.api",
    "restore": "rewriter.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rewriter' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
