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


def _attributes(value: object) -> list[tuple[str, Any]]:
    if isinstance(value, nn.Module):
        return list(value.named_children())
    return [] if isinstance(value, ModuleType | type) else list(getattr(value, "__dict__", {}).items())
