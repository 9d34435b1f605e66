"""What the simulated machine has, and ways to put things on its device."""

import os
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from simulator import CHIP, launches
from simulator.chips import SOC_NAMES, SOC_VARIABLE
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_map_only

MINDIESD = metadata.version("mindiesd") if find_spec("mindiesd") else None
BACKEND = "mindiesd" if MINDIESD else "eager"
HAS_NORM_ROPE_CONCAT = MINDIESD == "3.1.0" and CHIP != "duo"
IS_SOC_256 = os.environ[SOC_VARIABLE] == SOC_NAMES["a3-256"]
ADALN = "adaln_v2" if CHIP == "a5" else "adaln"

only_a2 = pytest.mark.skipif(CHIP != "a2", reason="the chips differ in limits, which other tests cover")
needs_mindiesd = pytest.mark.skipif(not MINDIESD, reason="needs mindiesd")
needs_norm_rope_concat = pytest.mark.skipif(not HAS_NORM_ROPE_CONCAT, reason="needs mindiesd 3.1.0")


def on_npu(values, dtype=None):
    return tree_map_only(torch.Tensor, lambda x: x.to("npu", dtype if x.is_floating_point() else None), values)


def launched_by(function, *args, **kwargs):
    launches.clear()
    function(*args, **kwargs)
    return launches.copy()


def compiles():
    return counters["stats"]["unique_graphs"]


def in_a_new_process(folder, code):
    """What a script prints on a machine like this one."""
    (script := folder / "script.py").write_text(code)
    launcher = Path(__file__).parents[1] / "simulator" / "launch.py"
    command = [sys.executable, launcher, "" if MINDIESD else "mindiesd", script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
