"""What stored code depends on besides its graph: versions, the machine and the user's options."""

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
from rewriter.ir.rule import name_of
from rewriter.options import Options
from rewriter.platforms.platform import Platform

Requirements = Mapping[str, str]  # by what a message calls them


def requirements(options: Options, platform: Platform) -> Requirements:
    is_named = isinstance(options.backend, str) and options.backend != "auto"
    return {
        "rewriter": release(),
        "torch": f"{torch.__version__} ({(torch.version.git_version or '')[:8]})",
        "Python": f"{host.python_version_tuple()[0]}.{host.python_version_tuple()[1]} on {host.machine()}",
        "the platform": f"{platform.name}{_source_of(type(platform))}",
        **platform.requirements(options.target),
        "the option backend": options.target.backend,
        "the backend's code": _source_of(options.backend_for(platform, {}).compile) if is_named else "",
        **{f"the option {name}": str(getattr(options, name)) for name in ("chip", "precision", "originals")},
        "the option disable": str(sorted(options.disable)),
        "the option kernels": str(dict(sorted(options.chosen.items()))),
        "the option rules": str([name_of(rule) for rule in options.rules]),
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


def _source_of(thing: Any) -> str:
    """A digest of the whole file that defines it, where it has one that is not ours."""
    with suppress(TypeError, OSError):
        if not thing.__module__.startswith("rewriter."):
            return f" ({digest(Path(inspect.getfile(thing)).read_bytes())[:8]})"
    return ""
