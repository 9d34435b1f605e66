"""Which package a user's file belongs to, so that it can import as `python -m` would let it."""

import ast
from itertools import takewhile
from pathlib import Path


def package_of(path: Path) -> tuple[Path, str] | None:
    """The package's top folder, and the dotted name of the file's own folder."""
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
