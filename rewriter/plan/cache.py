"""A cache of small files that concurrent processes share. A bad entry or folder only costs time."""

import atexit
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from filelock import FileLock


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def cached_file(name: str, key: str, make: Callable[[], bytes]) -> Path:
    """The file with the bytes that `make` returned for `key`. One process makes them; the others wait."""
    make = cache(make)
    with suppress(OSError):
        return _entry(_shared_folder(), name, key, make)
    return _entry(_private_folder(), name, key, make)


def _entry(folder: Path, name: str, key: str, make: Callable[[], bytes]) -> Path:
    # The name ends in a digest of the contents, so a truncated file is never loaded.
    with FileLock(folder / f"{name}-{key}.lock"):
        for path in folder.glob(f"{name}-{key}-*"):
            if _is_ours_alone(path) and path.name.endswith(digest(path.read_bytes())):
                return path
            path.unlink()
        contents = make()
        path = folder / f"{name}-{key}-{digest(contents)}"
        path.touch(mode=0o700)
        path.write_bytes(contents)
        return path


def _shared_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "rewriter"  # noqa: PTH111
    folder = Path(os.environ.get("REWRITER_CACHE_DIR") or default)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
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
