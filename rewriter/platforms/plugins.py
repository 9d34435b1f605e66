"""What is installed: packages' versions, and the platforms, rules and kernels that they offer through entry points."""

import warnings
from functools import cache
from importlib.metadata import distributions, entry_points
from typing import Any

from rewriter.errors import RewriteWarning, summary


def versions(*packages: str) -> dict[str, str]:
    """Of those that are installed. Nothing is imported."""
    return {name: found.version for name in packages if (found := next(iter(distributions(name=name)), None))}


@cache
def installed(group: str, kind: type) -> list[Any]:
    """An entry point names a subclass of `kind` or an instance. A broken one is left out, with a warning."""
    found = []
    for entry in sorted(entry_points(group=group), key=lambda entry: entry.name):
        try:
            offered = entry.load()
            plugin = offered() if isinstance(offered, type) else offered
            if not isinstance(plugin, kind):
                raise TypeError(f"it is no {kind.__name__}")
            found.append(plugin)
        except Exception as error:
            warnings.warn(f"rewriter: the plug-in {entry.name} is left out: {summary(error)}", RewriteWarning, 2)
    return found
