"""Runs the tests in simulated/ on each machine. They need the vendor's wheels, and so an environment of their own."""

import platform
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="needs x86-64")


def simulate(*arguments):
    result = subprocess.run([HERE / "simulate", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
    return result.stdout


def run_tests(machine, tests="", *options):
    simulate(*machine.split(), "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "simulated" / tests, *options)


def test_models_on_an_a2():
    run_tests("--chip a2", "test_models.py")


@pytest.mark.slow
def test_the_slow_ones_on_an_a2():
    run_tests("--chip a2", "", "-m", "slow")


def test_the_rest_on_an_a2():
    run_tests("--chip a2", "", "--ignore", HERE / "simulated" / "test_models.py")


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["duo", "a3", "a5"])
def test_on_another_chip(chip):
    run_tests(f"--chip {chip}")


@pytest.mark.parametrize("machine", ["--chip duo", "--chip a3-256", "--without-mindiesd"])
def test_with_less_of_mindiesd(machine):
    run_tests(machine, "test_machine.py")


@pytest.mark.slow
@pytest.mark.parametrize("machine", ["--torch 2.12", "--torch 2.10", "--torch 2.10 --without-mindiesd"])
def test_on_the_releases_that_most_users_have(machine):
    run_tests(machine)


@pytest.mark.slow
def test_the_pipeline_in_the_readme():
    rows = [line.split() for line in simulate(HERE.parents[2] / "benchmarks" / "ascend_pipeline.py").splitlines()[-6:]]
    assert [int(row[-2]) for row in rows[1:]] == [0] * 5  # compiles after the first request
    assert all(float(row[-3]) < 0.01 and int(row[-1]) < 0.6 * min(int(row[2]), int(row[5])) for row in rows)
