"""What rewriter raises and warns with."""

from collections.abc import Iterable


class RewriteError(RuntimeError):
    """A model could not be rewritten or compiled as asked."""


class RewriteWarning(UserWarning):
    """Part of a model runs without its rewrites. The report has the details."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> ValueError:
    return ValueError(f"unknown {kind} {name!r}; choose from: {', '.join(valid)}")


def summary(error: BaseException) -> str:
    """An exception on one line; compiler errors run to pages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return ": ".join([type(error).__name__, *lines[:1]])
