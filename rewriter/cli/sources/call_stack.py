"""What Python's stack tells about the module call that is starting. Global hooks see neither keywords nor callers."""

import traceback
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from torch import nn

from rewriter._torch.modules import module_call, unwrapped
from rewriter.cli.sources.python_file import PythonFile
from rewriter.frontend.components import components_of, is_main_denoiser

_NOT_USERS = ("torch", "rewriter")


class CallStack:
    def __init__(self, frame: FrameType | None, script: Path) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(frame))
        self._frames = list(takewhile(lambda frame: frame.f_code is not PythonFile.run.__code__, frames))
        self._script = script
        (self._module, args, kwargs), *outer = filter(None, map(module_call, self._frames))
        self._callers = [module for module, _, _ in outer]
        self.inputs = args, kwargs
        self.is_outermost = not outer

    def names(self) -> list[str]:
        """The module's class, then the variables and attributes that hold it."""
        module = self._module
        holders = (name for name, value in self._variables() if value is module)
        paths = (path for caller in self._callers for path, inner in caller.named_modules() if inner is module)
        return list(dict.fromkeys([type(unwrapped(module)).__name__, *holders, *paths]))

    def label(self) -> str:
        kind, *holders = self.names()
        return f"{kind} ({', '.join(holders)})" if holders else kind

    def denoisers(self) -> list[nn.Module | None]:
        """Those in the script's variables and pipelines. None is one that this module's pipeline has yet to get."""
        found: list[nn.Module | None] = []
        for name, value in self._variables():
            if isinstance(value, nn.Module):
                found += [value] if "." not in name and is_main_denoiser(name) else []
            elif slots := _denoisers_of(value):
                is_ours = any(x is self._module for _, x in _attributes(value))
                found += [x for x in slots if x is not None or is_ours]
        return found

    def pipeline(self) -> Any:
        """The largest one that has a denoiser and holds this module, or else None."""
        values = {id(x): x for _, x in self._variables() if not isinstance(x, nn.Module)}.values()
        pipelines = [x for x in values if any(denoiser is not None for denoiser in _denoisers_of(x))]
        holders = [x for x in pipelines if any(self._module in part.modules() for part in components_of(x).values())]
        return max(holders, key=lambda x: len(components_of(x)), default=None)

    def bypassed_module(self) -> nn.Module | None:
        """A module that holds this one, and whose `forward` was called directly, which runs no hook."""
        owners = (frame.f_locals.get("self") for frame in reversed(self._frames) if frame.f_code.co_name == "forward")
        return next((x for x in owners if isinstance(x, nn.Module) and self._module in x.modules()), None)

    def place(self) -> str:
        lines = (frame.f_lineno for frame in self._frames if frame.f_code.co_filename == str(self._script))
        return ":".join(map(str, filter(None, [self._script.name, next(lines, None)])))

    def _variables(self) -> Iterator[tuple[str, Any]]:
        for frame in reversed(self._frames):
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_USERS:
                for name, value in list(frame.f_locals.items()):
                    yield name, value
                    yield from ((f"{name}.{attribute}", inner) for attribute, inner in _attributes(value))


def _denoisers_of(value: object) -> list[nn.Module | None]:
    return [x for name, x in _attributes(value) if isinstance(x, nn.Module | None) and is_main_denoiser(str(name))]


def _attributes(value: object) -> list[tuple[str, Any]]:
    if isinstance(value, nn.Module):
        return list(value.named_children())
    return [] if isinstance(value, ModuleType | type) else list(getattr(value, "__dict__", {}).items())
