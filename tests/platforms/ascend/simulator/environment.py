"""Builds the simulator's environments, one for each stack.

They have to be separate ones: once torch_npu is installed, `import torch` needs CANN's libraries, and diffusers
calls Ascend operators even on CPU tensors.
"""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from . import stubs
from .stacks import DEFAULT_STACK, STACKS

REQUIREMENTS = Path(__file__).resolve().with_name("requirements.txt")
REPOSITORY = REQUIREMENTS.parents[4]
_AARCH64 = ("--platform", "manylinux_2_34_aarch64", "--python-version", "3.11")


class SetupError(Exception):
    """The environment could not be built. The next use tries again."""


class Environment:
    def __init__(self, stack: str) -> None:
        self._stack = STACKS[stack]
        self._root = REPOSITORY / (".venv-ascend" if stack == DEFAULT_STACK else f".venv-ascend-{stack}")
        self.python = self._root / "bin" / "python"
        self.libraries = self._root / "cann-stubs"

    def prepare(self) -> None:
        """Bring the environment up to date, redoing only the steps whose input has changed."""
        # The folder itself is the lock: a lock file inside it would not survive a rebuild.
        self._root.mkdir(exist_ok=True)
        self._lock = os.open(self._root, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            self._refresh("packages", [REQUIREMENTS], self._install_packages)
            self._refresh("stubs", stubs.SOURCES, lambda: stubs.build(self._root, self.libraries))
            self._refresh("project", [REPOSITORY / "pyproject.toml"], self._install_project)
        finally:
            os.close(self._lock)

    def _refresh(self, step: str, sources: Iterable[Path], build: Callable[[], None]) -> None:
        # The location is part of the fingerprint because a copied environment points back at the original.
        inputs = repr((self._root, self._stack, [source.read_bytes() for source in sources]))
        fingerprint = hashlib.sha256(inputs.encode()).hexdigest()
        stamp = self._root / f"{step}.stamp"
        if self.python.exists() and stamp.exists() and stamp.read_text() == fingerprint:
            return
        print(f"simulate: setting up {step} in {self._root}", file=sys.stderr, flush=True)
        stamp.unlink(missing_ok=True)
        try:
            build()
        except subprocess.CalledProcessError as error:
            raise SetupError(f"this set-up command failed: {shlex.join(map(str, error.cmd))}") from error
        stamp.write_text(fingerprint)  # Last, so that an interrupted step is redone.

    def _install_packages(self) -> None:
        tools = [*stubs.TOOLS, *["micromamba"] * bool(self._stack.conda_build)]
        if missing := [tool for tool in tools if not shutil.which(tool)]:
            raise SetupError(f"setting up the simulator needs {' and '.join(missing)}")
        # Resolved, since this interpreter may be a link inside the folder that is about to be emptied.
        self._run(Path(sys.executable).resolve(), "-m", "venv", "--clear", self._root)
        if self._stack.conda_build:
            self._base_on_conda()
        # Most modules are never imported, so compiling them all would only slow the first use.
        self._pip_install("--no-compile", f"torch=={self._stack.torch}", "--requirement", REQUIREMENTS)
        # torch_npu asks for torch's "+cpu" build, which conda-forge's is in all but name.
        self._pip_install("--no-compile", "--no-deps", *self._stack.vendor)
        if self._stack.mindiesd_python:
            self._overlay_mindiesd()

    def _base_on_conda(self) -> None:
        base = self._root / "conda"
        wanted = "python=3.11", f"pytorch={self._stack.torch}=cpu_{self._stack.conda_build}*"
        self._run("micromamba", "create", "--quiet", "--yes", "--prefix", base, "--channel", "conda-forge", *wanted)
        for folder in ("bin", "lib"):
            shutil.rmtree(self._root / folder)
        self._run(base / "bin" / "python", "-m", "venv", "--system-site-packages", self._root)

    def _overlay_mindiesd(self) -> None:
        (package,) = self._root.glob("lib/*/site-packages/mindiesd")
        variant = "torch" + "".join(self._stack.torch.split(".")[:2])
        plugin = package / "plugin" / variant / "libPTAExtensionOPS.so"
        # The older release's plugin does not have this operator, so the newer one's gets another name.
        binary = plugin.read_bytes()
        for end in (b"(", b"\0"):
            binary = binary.replace(b"\0norm_rope_concat" + end, b"\0not_in_a_release" + end)
        self._run(self.python, "-I", "-m", "pip", "uninstall", "--quiet", "--yes", "mindiesd")
        with tempfile.TemporaryDirectory() as folder:
            self._pip_install("--no-deps", *_AARCH64, "--target", folder, f"mindiesd=={self._stack.mindiesd_python}")
            shutil.copytree(folder, package.parent, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.so"))
        plugin.write_bytes(binary)
        plugin.chmod(0o755)

    def _install_project(self) -> None:
        self._pip_install("--no-deps", "--no-build-isolation", "--editable", REPOSITORY)

    def _pip_install(self, *arguments: str | Path) -> None:
        # -I keeps pip from taking a package on the caller's PYTHONPATH for an installed one.
        self._run(self.python, "-I", "-m", "pip", "install", "--quiet", *arguments)

    def _run(self, *command: str | Path) -> None:
        subprocess.run(
            command,
            check=True,
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            pass_fds=[self._lock],  # If we are killed, the next use waits for the orphaned installer.
            umask=0o022,  # mindiesd refuses to load a group-writable plugin.
        )
