"""The versions and the code that stored graphs depend on, in words that can explain a misfit."""

import inspect
import os
import platform as host
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

import rewriter
from rewriter.cache.disk import digest

Requirements = Mapping[str, str]  # by what a message calls them


def versions() -> Requirements:
    return {
        "rewriter": release(),
        "torch": f"{torch.__version__} ({(torch.version.git_version or '')[:8]})",
        "Python": f"{host.python_version_tuple()[0]}.{host.python_version_tuple()[1]} on {host.machine()}",
    }


def first_difference(then: Requirements, now: Requirements) -> str | None:
    for name in {**then, **now}:
        if then.get(name) != now.get(name):
            return f"{name} was {then.get(name, 'missing')}, and is {now.get(name, 'missing')} now"
    return None


def release() -> str:
    return f"{rewriter.__version__} ({_own_code()})"


@cache
def _own_code() -> str:
    """A version's number stays the same while its code is worked on."""
    folders = [Path(import_module(name).__path__[0]) for name in ("rewriter", "rewriter.passes")]
    files = {os.path.realpath(x) for folder in folders for x in folder.rglob("*") if x.suffix in (".py", ".h", ".cpp")}
    return digest(sorted(digest(Path(file).read_bytes()) for file in files))[:8]


def source_of(thing: Any) -> str:
    """A digest of the whole file that defines it, where it has one that is not ours."""
    with suppress(TypeError, OSError):
        if not thing.__module__.startswith("rewriter."):
            return f" ({digest(Path(inspect.getfile(thing)).read_bytes())[:8]})"
    return ""
