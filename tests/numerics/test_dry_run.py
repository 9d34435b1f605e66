"""Extra runs of a model leave no trace."""

import random
from types import SimpleNamespace

import numpy
import pytest
import torch
from toys import Stack

import rewriter
from rewriter.numerics import snapshot
from rewriter.numerics.dry_run import dry_run

X = torch.linspace(-1, 1, 24 * 64).view(24, 64)


class Drawing(Stack):
    def __init__(self):
        super().__init__(width=64)
        self.own = SimpleNamespace(python=random.Random(1), numpy=numpy.random.default_rng(1))

    def forward(self, x):
        self.drawn = random.random(), numpy.random.rand(), self.own.python.random(), self.own.numpy.random()
        return super().forward(x + sum(self.drawn) + torch.rand(()))


def in_a_budget(model, args, **options):
    rewriter.optimize(model, precision="int8", max_error=0.05, **options)


@pytest.mark.parametrize("look", [rewriter.find_matches, rewriter.verify, in_a_budget])
def test_every_source_of_random_numbers_is_put_back(look):
    seen = []
    for looks in (False, True):
        random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
        model = Drawing()
        if looks:
            result = look(model, (X,), backend="eager")
            assert getattr(result, "ok", True)
        model(X)
        seen.append((model.drawn, float(torch.rand(()))))
    assert seen[0] == seen[1]


def test_a_helpers_tensor_of_any_size_is_put_back():
    (model := Stack()).helper = SimpleNamespace(total=torch.zeros(300 << 20, dtype=torch.uint8))
    with dry_run(model, (), None):
        model.helper.total[-1] = 1
    assert not model.helper.total[-1]


def test_weights_that_an_offload_hook_holds_are_not_copied(monkeypatch):
    model, copied, take = Stack(), [], snapshot.Snapshot.__init__
    by_parameter = {weight: weight.data for weight in model.parameters()}
    model.hook = SimpleNamespace(a=by_parameter, b=dict(model.state_dict()), state=torch.zeros(3))
    monkeypatch.setattr(snapshot.Snapshot, "__init__", lambda self, *args: copied.extend(args[0]) or take(self, *args))
    with dry_run(model, (), None):
        assert [x.shape for x in copied] == [(3,)]
