"""Builds the simulator's virtual environment.

It has to be a separate one: once torch_npu is installed, `import torch` needs CANN's libraries, and diffusers
calls Ascend operators even on CPU tensors.
"""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from . import stubs

REQUIREMENTS = Path(__file__).resolve().with_name("requirements.txt")
REPOSITORY = REQUIREMENTS.parents[3]
ROOT = REPOSITORY / ".venv-ascend"
PYTHON = ROOT / "bin" / "python"
STUBS = ROOT / "cann-stubs"


class SetupError(Exception):
    """The environment could not be built. The next use tries again."""


def prepare() -> None:
    """Bring the environment up to date, redoing only the steps whose input has changed."""
    with _locked() as lock:
        _refresh("packages", REQUIREMENTS, lambda: _install_packages(lock))
        _refresh("stubs", Path(stubs.__file__), lambda: stubs.build(ROOT, STUBS))
        _refresh("project", REPOSITORY / "pyproject.toml", lambda: _install_project(lock))


@contextmanager
def _locked() -> Iterator[int]:
    # The folder itself is the lock: a lock file inside it would not survive a rebuild.
    ROOT.mkdir(exist_ok=True)
    lock = os.open(ROOT, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock
    finally:
        os.close(lock)


def _refresh(step: str, source: Path, build: Callable[[], None]) -> None:
    # The location is part of the fingerprint because a copied environment points back at the original.
    fingerprint = hashlib.sha256(bytes(ROOT) + source.read_bytes()).hexdigest()
    stamp = ROOT / f"{step}.stamp"
    if PYTHON.exists() and stamp.exists() and stamp.read_text() == fingerprint:
        return
    print(f"simulate: setting up {step} in {ROOT}", file=sys.stderr, flush=True)
    stamp.unlink(missing_ok=True)
    try:
        build()
    except subprocess.CalledProcessError as error:
        raise SetupError(f"this set-up command failed: {shlex.join(map(str, error.cmd))}") from error
    stamp.write_text(fingerprint)  # Last, so that an interrupted step is redone.


def _install_packages(lock: int) -> None:
    if missing := [tool for tool in stubs.TOOLS if not shutil.which(tool)]:
        raise SetupError(f"building the stand-in CANN libraries needs {' and '.join(missing)}")
    # Resolved, since this interpreter may be a link inside the folder that is about to be emptied.
    _run(lock, Path(sys.executable).resolve(), "-m", "venv", "--clear", ROOT)
    # Most modules are never imported, so compiling them all would only slow the first use.
    _pip_install(lock, "--no-compile", "--requirement", REQUIREMENTS)


def _install_project(lock: int) -> None:
    _pip_install(lock, "--no-deps", "--no-build-isolation", "--editable", REPOSITORY)


def _pip_install(lock: int, *arguments: str | Path) -> None:
    # -I keeps pip from taking a package on the caller's PYTHONPATH for an installed one.
    _run(lock, PYTHON, "-I", "-m", "pip", "install", "--quiet", *arguments)


def _run(lock: int, *command: str | Path) -> None:
    subprocess.run(
        command,
        check=True,
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        pass_fds=[lock],  # If we are killed, the next use waits for the orphaned installer.
        umask=0o022,  # mindiesd refuses to load a group-writable plugin.
    )
