"""A cache of files that concurrent processes share. A bad entry or folder only costs time."""

import atexit
import hashlib
import os
import re
import shutil
import stat
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_path

_DEFAULT_MEGABYTES = 1024
_ENTRY = re.compile(r"(?P<kind>[a-z-]+?)-[0-9a-f]{20}(-[0-9a-f]{20})*(?P<lock>\.lock)?")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def cached_file(name: str, key: str, make: Callable[[], bytes]) -> Path:
    """The file with the bytes that `make` returned for `key`. One process makes them; the others wait."""
    make = cache(make)
    with suppress(OSError):
        return _entry(_shared_folder(), name, key, make)
    return _entry(_private_folder(), name, key, make)


def _entry(folder: Path, name: str, key: str, make: Callable[[], bytes]) -> Path:
    with FileLock(folder / f"{name}-{key}.lock"):
        for path in folder.glob(f"{name}-{key}-*"):
            if _read(path) is not None:
                return path
            path.unlink(missing_ok=True)
        return _write(folder, f"{name}-{key}", make())


def as_file(library: bytes) -> Path:
    """A shared library can be loaded only from a file."""
    return cached_file("library", digest(library), lambda: library)


def get_all(name: str, key: str) -> Iterator[bytes]:
    """One key may have any number of items."""
    with suppress(OSError):
        yield from filter(None, map(_read, sorted(_shared_folder().glob(f"{name}-{key}-*"))))


def put(name: str, key: str, item: str, contents: bytes | None) -> None:
    """Replaces the item, or with None removes it."""
    with suppress(OSError):
        folder, stem = _shared_folder(), f"{name}-{key}-{item}"
        for path in folder.glob(f"{stem}-*"):
            path.unlink(missing_ok=True)
        if contents is not None:
            _write(folder, stem, contents)


def _read(path: Path) -> bytes | None:
    """The name ends in a digest of the contents, so a truncated or half-written file is never used."""
    with suppress(FileNotFoundError):
        if _is_ours_alone(path) and path.name.endswith(digest(contents := path.read_bytes())):
            os.utime(path)  # the longest unused go first
            return contents
    return None


def _write(folder: Path, stem: str, contents: bytes) -> Path:
    path = folder / f"{stem}-{digest(contents)}"
    path.touch(mode=0o700)
    path.write_bytes(contents)
    room = _size_limit() - len(contents)
    for other, status in sorted(_entries(folder), key=lambda entry: -entry[1].st_mtime):
        if other != path and (room := room - status.st_size) < 0:
            other.unlink(missing_ok=True)
    return path


def _size_limit() -> int:
    text = os.environ.get("REWRITER_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise ValueError(f"REWRITER_CACHE_MB must be a whole number of megabytes, not {text!r}")
    return int(text) * 1_000_000


def _entries(folder: Path, with_locks: bool = False) -> Iterator[tuple[Path, os.stat_result]]:
    """Ours alone, since the user may have named a folder with other files in it."""
    for path in folder.glob("*-*"):
        if (parts := _ENTRY.fullmatch(path.name)) and (with_locks or not parts["lock"]):
            with suppress(FileNotFoundError):
                yield path, path.stat()


def cache_contents() -> dict[str, Any]:
    kinds: dict[str, Counter[str]] = {}
    for path, status in sorted(_entries(cache_folder())):
        kinds.setdefault(_ENTRY.sub(r"\g<kind>", path.name), Counter()).update(entries=1, bytes=status.st_size)
    total = sum(kind["bytes"] for kind in kinds.values())
    return {"version": 1, "folder": str(cache_folder()), "bytes": total, "limit": _size_limit(), "kinds": kinds}


def clear_cache() -> None:
    for path, _ in _entries(cache_folder(), with_locks=True):
        path.unlink(missing_ok=True)


def cache_folder() -> Path:
    try:
        return Path(os.environ.get("REWRITER_CACHE_DIR") or user_cache_path("rewriter", appauthor=False))
    except RuntimeError:  # the user has no home, as in some containers
        return _private_folder()


def _shared_folder() -> Path:
    (folder := cache_folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_ours_alone(folder):
        raise PermissionError(f"other users can write to {folder}")
    return folder


def _is_ours_alone(path: Path) -> bool:
    if not hasattr(os, "getuid"):  # Windows has neither owners nor modes in `stat`, and keeps home folders private
        return True
    status = path.stat()
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@cache
def _private_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="rewriter-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
