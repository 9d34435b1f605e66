import gc
import os
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from weakref import WeakSet

import pytest
import torch
import torch._dynamo

from rewriter.measure.tuner import Tuner

pytest.register_assert_rewrite("helpers")


def pytest_addoption(parser):
    parser.addoption(
        "--symbolic", action="store_true", help="trace with symbolic sizes even in tests marked fixed_sizes"
    )


def pytest_configure(config):
    cache = Path(config.rootpath, ".pytest_cache", "rewriter")
    os.environ.setdefault("REWRITER_CACHE_DIR", str(cache))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # a pool would import torch again in each process
    gc.set_threshold(200_000, 50, 1000)  # importing and tracing make millions of objects that stay alive


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def own_graphs(monkeypatch):
    """Tests replace parts of rewriter, which no key knows of. So none gets the graphs of another."""
    monkeypatch.setenv("REWRITER_CACHE_GRAPHS", "0")
    monkeypatch.setattr("rewriter.capture.sharing._everyones", WeakSet())


@pytest.fixture(autouse=True)
def sizes(request, monkeypatch):
    """Half of the suite's time would go to torch's arithmetic on symbolic sizes, which most tests are not about."""
    if request.node.get_closest_marker("fixed_sizes") and not request.config.getoption("symbolic"):
        monkeypatch.setattr("rewriter.capture.tracer._SYMBOLIC_SIZES", False)
    elif request.path.parent.name in ("rules", "cpu") or request.path.stem == "test_models":
        # With symbolic sizes and few repeats, filling this cache of torch's takes longer than it saves.
        request.addfinalizer((undo := ExitStack()).close)
        undo.enter_context(torch._dynamo.config.patch(fake_tensor_cache_enabled=False))


@pytest.fixture
def measured(monkeypatch):
    """Stands in for the timing, at any size. It takes each kernel's seconds, or a function of the kind of site."""

    def give(of_kind=None, **seconds):
        timings = SimpleNamespace(get=lambda kind, default: of_kind(kind) if of_kind else seconds)
        monkeypatch.setattr("rewriter.measure.trials.LEAST_ELEMENTS", 0)
        monkeypatch.setattr("rewriter.measure.tuner.Bench.tune", lambda *_: Tuner(timings))
        return Tuner(timings)

    return give
