"""`parallel=True` on two gloo ranks."""

import pytest
from ranks import on_ranks
from scenarios import SCENARIOS, run_all


def test_each_scenario(tmp_path):
    """They are one test, since starting the ranks takes longer than most of them."""
    each = on_ranks(2, run_all, tmp_path, list(SCENARIOS))
    if failures := [f"{name}, on rank {i}:\n{why}" for i, own in enumerate(each) for name, why in own.items() if why]:
        pytest.fail("\n".join(failures), pytrace=False)
    assert [list(own) for own in each] == [list(SCENARIOS)] * 2
