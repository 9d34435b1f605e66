"""A region's life: what one failure costs, what the report says of it now, and who holds its memory."""

import copy
import gc
import pickle
import threading
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, Spy
from torch import nn
from torch.testing import assert_close
from toys import COUNTS, Block, Stack

import rewriter
from rewriter import RewriteWarning
from rewriter._torch import limits

X = torch.linspace(-1, 1, 64).view(4, 16)


def first_line(model):
    return repr(rewriter.report(model)).splitlines()[0]


class Moody(Block):
    mood = None

    def forward(self, x):
        if self.mood == "breaks":
            torch._dynamo.graph_break()
        if self.mood == "loops":
            for _ in range(600):
                x = x.sin()
        if str(self.mood).startswith("grows"):
            self.mood += "!"
            x = x * len(self.mood)
        return super().forward(x)


@pytest.mark.parametrize(("mood", "calls"), [("breaks", 1), ("loops", 1), ("grows", 4)])
@pytest.mark.parametrize("moody", [0, 1])
def test_one_blocks_failure_is_its_own(mood, calls, moody):
    reference = Stack(block=Moody)
    reference.blocks[moody].mood = mood
    model = rewriter.optimize(copy.deepcopy(reference), backend="eager", max_compiles=3)
    with pytest.warns(RewriteWarning):
        for _ in range(calls):
            assert_close(model(X), reference(X))
    report, is_whole = rewriter.report(model), mood == "breaks"
    assert {note.module for note in report.fallbacks} == {f"blocks.{moody}"}
    assert report.counts["gelu_mlp"] == (3 if is_whole else 2)
    assert first_line(model).endswith(f"; running as written: blocks.{moody}") != is_whole


SWITCH = {"is_on": False}


class Branching(nn.Module):
    is_on = False

    def forward(self, x, is_on=False):
        return F.rms_norm(x, [16]) if is_on or self.is_on or SWITCH["is_on"] or len(x) > 8 else x + 1


@pytest.mark.parametrize("way", ["argument", "attribute", "global", "size"])
def test_a_first_call_with_no_match_does_not_settle_it(way, monkeypatch):
    model = Stack()
    model.final = Branching()
    rewriter.optimize(model, backend="eager", strict=True)(X)
    assert rewriter.report(model).counts["rms_norm"] == 3
    model.final.is_on = way == "attribute"
    monkeypatch.setitem(SWITCH, "is_on", way == "global")
    model.final(X.repeat(3 if way == "size" else 1, 1), way == "argument")
    assert rewriter.report(model).counts["rms_norm"] == 4


def replace_the_block(model):
    model.blocks[1] = Block()


def replace_its_forward(model):
    model.blocks[1].forward = types.MethodType(lambda self, x: x * 2, model.blocks[1])


@pytest.mark.parametrize("change", [replace_the_block, replace_its_forward])
def test_a_block_that_was_replaced_is_no_longer_counted(change):
    model = rewriter.optimize(Stack(), backend="eager")
    model(X)
    change(model)
    model(X)
    report = rewriter.report(model)
    assert report.counts == {"rms_norm": 3, "gelu_mlp": 2}
    assert [(note.module, note.kind) for note in report.fallbacks] == [("blocks.1", "replaced")]
    assert first_line(model).endswith("running as written: blocks.1")
    rewriter.optimize(model, backend="eager")(X)
    assert rewriter.report(model).fallbacks == []


def test_a_wrapper_that_passes_the_call_on_changes_nothing():
    model = rewriter.optimize(Stack(), backend="eager")
    model.blocks[1].forward = lambda x, inner=model.blocks[1].forward: inner(x) * 2
    model(X)
    assert (rewriter.report(model).counts, rewriter.report(model).fallbacks) == (COUNTS, [])


def test_the_counts_follow_a_new_forward_of_the_class(monkeypatch):
    model = rewriter.optimize(Stack(), backend="eager")
    model(X)
    monkeypatch.setattr(Block, "forward", lambda self, x: self.norm(x))
    assert rewriter.report(model).counts == {"rms_norm": 1}
    model(X)
    assert rewriter.report(model).counts == {"rms_norm": 4}
    model.blocks[0].norm = nn.Identity()
    model(X)
    assert rewriter.report(model).counts == {"rms_norm": 3}


class Looping(Block):
    def __init__(self, width):
        super().__init__(width)
        self._settings = {"steps": 1}

    def forward(self, x, more=0):
        for _ in range(self._settings["steps"] + more):
            x = x.sin()
        return super().forward(x)


def test_a_failure_that_follows_from_a_private_setting_or_a_number():
    model = rewriter.optimize(Stack(block=Looping), backend="eager")
    model.blocks[0]._settings["steps"] = 2000
    with pytest.warns(RewriteWarning, match="loop"):
        model.blocks[1](X, 2000)
    model(X)
    model.blocks[1](X, 2)
    assert rewriter.report(model).as_written == ["blocks.0"]


@pytest.mark.parametrize("backend", ["eager", "auto"])
def test_deleting_the_model_frees_it(backend):
    model = rewriter.optimize(Stack(), backend=backend)
    model(X)
    held = [weakref.ref(x) for x in (model, *model.parameters())]
    del model
    gc.collect()
    assert not any(ref() is not None for ref in held)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda block: pickle.loads(pickle.dumps(block))])
def test_a_copy_of_one_block_is_one_block(duplicate):
    model = rewriter.optimize(Stack(), backend="eager")
    model.cannot_be_copied = threading.Lock()
    block = duplicate(model.blocks[1])
    assert_close(block(X), model.blocks[1](X))
    assert rewriter.report(block).counts == {"rms_norm": 1, "gelu_mlp": 1}
    assert "forward" not in vars(rewriter.restore(duplicate(model.blocks[1])))


def test_find_matches_leaves_its_inputs_alone():
    def function(x, cache, counter):
        cache.items.append(x.mul_(2))
        counter.running_mean.add_(1)
        return F.rms_norm(x, [16])

    x, cache, counter = X.clone(), types.SimpleNamespace(items=[], lock=threading.Lock()), nn.BatchNorm1d(2)
    assert rewriter.find_matches(Function(function), (x, cache, counter)).counts == {"rms_norm": 1}
    assert (torch.equal(x, X), cache.items, counter.running_mean.tolist()) == (True, [], [0, 0])


def by_range(x):
    return sum(x[t].sin() for t in range(len(x)))


def by_enumerate(x):
    total = 0
    for t, _ in enumerate([None] * 2000):
        total = total + x[t]
    return total


@pytest.mark.parametrize("function", [by_range, by_enumerate])
def test_a_long_loop_is_refused_at_its_start_and_a_short_one_is_still_taken(function, monkeypatch):
    nodes, create = [], torch.fx.Graph.create_node
    monkeypatch.setattr(torch.fx.Graph, "create_node", lambda *args, **kw: nodes.append(1) or create(*args, **kw))
    model, x = rewriter.optimize(Function(function), backend=(spy := Spy())), torch.randn(2000, 4)
    with pytest.warns(RewriteWarning, match="a loop runs more than 512 steps"):
        assert_close(model(x), function(x))
    assert len(nodes) < 50
    if function is by_range:
        model(x[:3])
        assert len(spy.graphs) == 1


def test_a_graph_past_the_limit_runs_as_written(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 5)
    model = rewriter.optimize(Block(), backend="eager")
    with pytest.warns(RewriteWarning, match="too many to rewrite"):
        assert_close(model(X), Block.forward(model, X))
