"""Runs a user's Python file in this process, much as `python file.py` would."""

import ast
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from itertools import count, takewhile
from pathlib import Path
from types import ModuleType

import torch

_serial, _PREFIX = count(), "_rewriter_source_"


class PythonFile:
    """A file of the user's, and the module in which it runs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Dynamo finds a function's globals by its module's name, and caches them: each load needs its own.
        self.name = f"{_PREFIX}{next(_serial)}"
        self.module = sys.modules[self.name] = ModuleType(self.name)
        self.module.__file__ = str(path)
        self._known_modules = set(sys.modules)

    def run(self) -> None:
        exec(compile(self.path.read_bytes(), self.path, "exec"), vars(self.module))

    @contextmanager
    def environment(self, args: Sequence[str] = (), *, as_main: bool = False) -> Iterator[None]:
        """The file's folder stays on `sys.path` afterwards, since a `forward` may import a neighbour."""
        folder = self.path.resolve().parent
        if package := _package_of(self.path.resolve()):
            top, self.module.__package__ = package
            sys.path.insert(0, str(top.parent))
            if (folder / f"{top.name}.py").exists():  # once the folder is on the path, that file hides the package
                import_module(top.name)
        sys.path.insert(0, str(folder))
        with ExitStack() as undo:
            undo.callback(os.chdir, Path.cwd())
            undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
            undo.callback(setattr, sys, "argv", sys.argv)
            sys.argv = [str(self.path), *args]
            if as_main:
                undo.callback(sys.modules.update, __main__=sys.modules["__main__"])
                sys.modules["__main__"] = self.module
                undo.enter_context(self.named("__main__"))
            yield

    @contextmanager
    def named(self, name: str) -> Iterator[None]:
        before, self.module.__name__ = self.module.__name__, name
        try:
            yield
        finally:
            self.module.__name__ = before

    def files(self) -> list[Path]:
        """The paths of this file and of the modules that it has imported."""
        imported = [module for name, module in sys.modules.copy().items() if name not in self._known_modules]
        names = [getattr(module, "__dict__", {}).get("__file__") for module in imported]  # wakes no lazy module
        return [self.path, *map(Path, filter(None, names))]


@contextmanager
def forgetting_files() -> Iterator[None]:
    """The files that run in here lose their variables afterwards, which frees their weights."""
    known = set(sys.modules)
    yield
    for name in sys.modules.keys() - known:
        if name.startswith(_PREFIX):
            vars(sys.modules.pop(name)).clear()


def _package_of(path: Path) -> tuple[Path, str] | None:
    """The top folder of the package that holds the file, and the dotted name of the file's own folder."""
    folders = list(takewhile(lambda folder: folder.name and "." not in folder.name, path.parents))
    marked = len(list(takewhile(lambda folder: (folder / "__init__.py").is_file(), folders)))
    # A package needs no __init__.py, so the file's own imports may be the only sign of it.
    imported = [_depth_of(node, folders) for node in ast.walk(ast.parse(path.read_bytes(), path))]
    inside = folders[: max(marked, *imported)]
    return (inside[-1], ".".join(folder.name for folder in reversed(inside))) if inside else None


def _depth_of(node: ast.AST, folders: list[Path]) -> int:
    """How many of the folders around the file an import shows to be in its package."""
    if isinstance(node, ast.ImportFrom):
        if node.level:
            return node.level
        names = [f"{node.module}.{alias.name}" for alias in node.names]
    elif isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    else:
        return 0
    starts = [name.split(".")[:2] for name in names if "." in name]
    depths = (
        depth
        for depth, folder in enumerate(folders, 1)
        for top, inner in starts
        if folder.name == top and ((folder / inner).is_dir() or (folder / f"{inner}.py").is_file())
    )
    return next(depths, 0)
