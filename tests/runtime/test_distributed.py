"""diffusers' context and tensor parallelism, on two gloo ranks that share a kernel cache."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import qwen


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "variant"), [("context", "edit"), ("anything", "base"), ("tensor", "base")])
def test_two_ranks_equal_one_process(tmp_path, kind, variant):
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "REWRITER_CACHE_DIR": str(tmp_path / "cache"),
    }
    script = [sys.executable, Path(__file__).with_name("two_ranks.py")]
    ranks = [
        subprocess.Popen([*script, rank, tmp_path / "store", kind, variant], env=environment, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        outputs = [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert max(first["error"], second["error"]) < 1e-5
    if kind == "context":
        assert (first["counts"], first["fallbacks"]) == (qwen.counts(), [])
    elif kind == "anything":  # which reads sizes from the other ranks, and so breaks the graph around attention
        assert (first["counts"], first["as_written"]) == (qwen.counts(), [])
    else:
        assert [note["module"] for note in first["fallbacks"] if "DTensors" in note["reason"]] == [
            "transformer_blocks.0",
            "transformer_blocks.1",
        ]
    assert first["counts"] == second["counts"]
    assert kind == "anything" or first["matches"] == second["matches"]  # its ranks have other sizes, and so other times
