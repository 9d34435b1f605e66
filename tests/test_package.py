"""The package as a whole: the direction of its imports, what it needs, and its version."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import tomllib
from typer.testing import CliRunner

import rewriter
from rewriter.cli import app

ROOT = Path(__file__).parent.parent


def test_imports_run_one_way():
    """pyproject.toml has the layers."""
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_every_folder_is_packaged():
    folders = [file.parent for top in ("rewriter", "passes") for file in (ROOT / top).rglob("__init__.py")]
    names = {".".join(folder.relative_to(ROOT).parts).replace("passes", "rewriter.passes") for folder in folders}
    assert set(tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]) == names


def test_the_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"rewriter {metadata.version('rewriter')}\n"
    assert rewriter.__version__ == metadata.version("rewriter")


def test_no_folder_hides_a_public_function():
    assert not {path.stem for path in (ROOT / "rewriter").iterdir()} & set(rewriter.__all__)
