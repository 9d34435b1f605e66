"""The commands, and getting a model from a file."""

from rewriter.cli.commands import app

__all__ = ["app"]
