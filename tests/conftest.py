import os
from pathlib import Path

import pytest
import torch

pytest.register_assert_rewrite("helpers")


def pytest_configure(config):
    cache = Path(config.rootpath, ".pytest_cache", "rewriter")
    os.environ.setdefault("REWRITER_CACHE_DIR", str(cache))


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
