import pytest
from simulator import calls, failing, failing_late, launches, waits
from simulator.runtime import queue

from rewriter.platforms.ascend import vendor

vendor.mindie()  # before a test module imports mindiesd itself, which would change the format setting for the others


@pytest.fixture(autouse=True)
def clean_device():
    for record in (calls, launches, waits):
        record.clear()
    yield
    failing.clear()
    failing_late.clear()
    queue.restart()
