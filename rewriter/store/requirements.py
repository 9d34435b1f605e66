"""What stored code depends on besides the model: versions, the machine, settings and the user's options."""

import os
import platform as host
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pathlib import Path

import torch

import rewriter
from rewriter.engine.rule import name_of
from rewriter.options import Options
from rewriter.plan.cache import digest
from rewriter.platforms.platform import Platform
from rewriter.store.fingerprint import Fingerprints
from rewriter.torch_internals.compilers import inductor_settings

Requirements = Mapping[str, str]  # by what a message calls them


def requirements(options: Options, platform: Platform) -> Requirements:
    describe = Fingerprints(is_deep=True)
    rules = [rule if rule in options.rules else type(rule) for rule in options.enabled_rules]
    return {
        "rewriter": f"{rewriter.__version__} ({_own_code()})",
        "torch": f"{torch.__version__} ({torch.version.git_version[:8]})",
        "Python": f"{host.python_version_tuple()[0]}.{host.python_version_tuple()[1]} on {host.machine()}",
        "the platform": f"{platform.name}, {describe(type(platform))}",
        **platform.requirements(options.target),
        **{f"the option {name}": describe(getattr(options, name)) for name in ("backend", "chip", "disable")},
        **{f"the option {name}": describe(getattr(options, name)) for name in ("precision", "originals")},
        "the option kernels": describe(dict(sorted(options.kernels.items()))),
        "the option rules": describe([name_of(rule) for rule in options.rules]),
        "the code of the rules": describe(rules),
        "the list of passes": describe([step.name for step in options.enabled_passes(platform)]),
        "Inductor's configuration": digest(sorted(inductor_settings().items())),
    }


def first_difference(then: Requirements, now: Requirements) -> str | None:
    for name in {**then, **now}:
        if then.get(name) != now.get(name):
            return f"{name} was {then.get(name, 'missing')}, and is {now.get(name, 'missing')} now"
    return None


@cache
def _own_code() -> str:
    """A version's number stays the same while its code is worked on."""
    folders = [Path(import_module(name).__path__[0]) for name in ("rewriter", "rewriter.passes")]
    files = {os.path.realpath(x) for folder in folders for x in folder.rglob("*") if x.suffix in (".py", ".h", ".cpp")}
    return digest(sorted(digest(Path(file).read_bytes()) for file in files))[:8]
