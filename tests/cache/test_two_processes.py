"""A real second process, with a warm cache or a saved file, against eager. The check is off, so that nothing hides."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def printed_by(*command, **environment):
    done = subprocess.run([sys.executable, *command], env=os.environ | environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(("seed", "backend"), [("0", "eager"), pytest.param("1", "inductor", marks=pytest.mark.slow)])
def test_whatever_has_changed_in_between_is_seen_and_the_rest_is_not_compiled(tmp_path, seed, backend):
    first, later = (printed_by(HERE / "two_processes.py", tmp_path, seed, backend, *more) for more in ([], ["later"]))
    assert first == {key: [True, "compiled"] for key in first}
    assert later == {**first, "13": [True, "file"], "14": [True, "cache"]}


@pytest.mark.slow
def test_a_whole_pipeline_serves_with_no_compiler(tmp_path):
    pytest.importorskip("transformers")
    script, file = HERE / "whole_pipeline.py", tmp_path / "pipeline.rw"
    built = printed_by(script, "build", file)
    bare = dict.fromkeys(["REWRITER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "PATH"], str(tmp_path / "empty"))
    served = printed_by(script, "serve", file, **bare, CXX="none")
    assert built["counts"] == served["counts"] and all(served["counts"].values()) and len(served["counts"]) == 3
    assert served["error"] < 1e-3 and served["backend"] == "inductor"
    assert "file" in served["origins"] and set(served["origins"]) <= {"file", "shared"}
