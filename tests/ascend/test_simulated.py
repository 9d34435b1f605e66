"""Runs the tests in simulated/ on each chip. They need the vendor's wheels, and so an environment of their own."""

import platform
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="needs x86-64 Linux")
@pytest.mark.parametrize("chip", ["a2", "a3", "a5", "duo"])
def test_on_a_simulated_chip(chip):
    command = [HERE / "simulate", "--chip", chip, "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "simulated"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
