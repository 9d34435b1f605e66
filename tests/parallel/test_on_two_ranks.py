"""`parallel=True` on two gloo ranks."""

import pytest
from ranks import on_ranks
from scenarios import SCENARIOS, run_all

QUICK = [name for name in SCENARIOS if name.startswith(("any_length", "the_models", "different_inputs", "a_failure"))]


@pytest.mark.parametrize(
    "names",
    [QUICK, pytest.param([x for x in SCENARIOS if x not in QUICK], marks=pytest.mark.slow)],
    ids=["quick", "rest"],
)
def test_each_scenario(tmp_path, names):
    """They are one test, since starting the ranks takes longer than most of them."""
    each = on_ranks(2, run_all, tmp_path, names)
    if failures := [f"{name}, on rank {i}:\n{why}" for i, own in enumerate(each) for name, why in own.items() if why]:
        pytest.fail("\n".join(failures), pytrace=False)
    assert [list(own) for own in each] == [names] * 2
