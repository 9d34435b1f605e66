import gc
import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo
from stand_in_clock import on  # noqa: F401

from rewriter.cache.artifacts import stop_sharing
from rewriter.compiler.tuner import Ranking
from rewriter.platforms.registry import platforms, unregister_platform

pytest.register_assert_rewrite("helpers")


def pytest_configure(config):
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # a pool would import torch again in each process
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    gc.set_threshold(200_000, 50, 1000)  # importing and tracing make millions of objects that stay alive


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def own_graphs(monkeypatch, tmp_path_factory, pytestconfig):
    """The cache is on, as it is for users. Tests replace parts of rewriter, so none gets the graphs of another."""
    folder = tmp_path_factory.mktemp("cache")
    shared = Path(pytestconfig.rootpath, ".pytest_cache", "rewriter")
    for build in shared.glob("cpu-*[!k]"):  # the C++ kernels, which take long to build, without their locks
        shutil.copy(build, folder)
    monkeypatch.setenv("REWRITER_CACHE_DIR", str(folder))
    stop_sharing()
    yield
    shared.mkdir(parents=True, exist_ok=True)
    for build in folder.glob("cpu-*[!k]"):
        if not (shared / build.name).exists():
            shutil.copy(build, shared)
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def no_platform_stays_registered():
    yield
    for platform in platforms():
        unregister_platform(platform.name)


@pytest.fixture(autouse=True)
def sizes(request):
    if request.path.parent.name in ("rules", "cpu") or request.path.stem == "test_models":
        # With symbolic sizes and few repeats, filling this cache of torch's takes longer than it saves.
        request.addfinalizer((undo := ExitStack()).close)
        undo.enter_context(torch._dynamo.config.patch(fake_tensor_cache_enabled=False))


@pytest.fixture
def measured(monkeypatch):
    """Stands in for the timing, at any size. It takes each kernel's seconds, or a function of the kind of site."""

    def give(of_kind=None, **seconds):
        timings = SimpleNamespace(get=lambda kind, default: of_kind(kind) if of_kind else seconds)
        monkeypatch.setattr("rewriter.compiler.trials.LEAST_ELEMENTS", 0)
        monkeypatch.setattr("rewriter.compiler.tuner.Autotuner.tune", lambda *_: Ranking(timings))
        return Ranking(timings)

    return give
