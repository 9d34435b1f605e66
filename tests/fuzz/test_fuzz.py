"""A few random programs on each run, and proof that they would find a fault. differential.py runs any number."""

from collections import Counter
from importlib import import_module

import pytest
from differential import faults, try_seed

from rewriter import ops
from rewriter.extend import aten, erase_unused, source_of


def skip_any_copy(node, memory):
    if (copy := source_of(node)).target == aten.clone.default and not memory.writes_to([source_of(copy)]):
        node.replace_input_with(copy, source_of(copy))
        erase_unused([copy])


def sum_biases_as_they_are(m, dtype):
    factors = [(m.bias, (m.on_logits or 1) * (m.on_bias or 1)), (m.more_bias, m.on_logits or 1), (m.late_bias, 1)]
    terms = [x if factor == 1 else x * factor for x, factor in factors if x is not None]
    return sum(terms[1:], terms[0]).float() if terms else None


def take_out(mend, unmended, monkeypatch):
    owner, _, name = mend.rpartition(".")
    module, _, kind = owner.partition(":")
    module = import_module(f"rewriter.{module}")
    monkeypatch.setattr(getattr(module, kind) if kind else module, name, unmended)


# Each mend, what stands in its place when it is taken out, and the first seed that then fails.
MENDS = {
    "passes.normalize.out_of_place._skip_copy": (skip_any_copy, 83),
    "passes.rules.attention_written._bias": (sum_biases_as_they_are, 631),
    "passes.rules.attention_written._without_masked_nans": (lambda query, key, keep: (key, None), 175),
    "passes.patterns.activations:Activation._is_everywhere": (lambda *args: True, 373),
    "ir.edit._follow_aliases": (lambda *args: None, 2891),
}


@pytest.mark.parametrize("first_seed", [0, 500])
def test_random_programs(first_seed):
    assert list(faults(first_seed, 60)) == []


@pytest.mark.slow
def test_many_random_programs():
    sites = Counter()
    assert list(faults(1000, 2000, sites)) == []
    assert set(sites) == set(ops.__all__) - {"linear"}  # which needs no rule


@pytest.mark.parametrize("mend", MENDS)
def test_a_program_finds_the_fault_when_a_mend_is_taken_out(mend, monkeypatch):
    unmended, seed = MENDS[mend]
    assert try_seed(seed)[0] is None
    take_out(mend, unmended, monkeypatch)
    assert try_seed(seed)[0]
