"""`report(...).calls`, and the warning that each new cause gives."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import Function
from toys import Block, Stack

import rewriter
from rewriter.cache.artifacts import stop_sharing
from rewriter.frontend import causes
from rewriter.plan.fallback import MOST_CAUSES, Fallback, Kind
from rewriter.runtime.counters import Counters

X = torch.linspace(-1, 2, 96).view(2, 3, 16)
REGIONS = 4  # of a Stack: three blocks and a norm. Its head holds no match.


@contextmanager
def warned():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(x.message) for x in caught if x.category is rewriter.RewriteWarning]


def counted(model):
    calls = rewriter.report(model).calls
    assert calls.as_written == sum(x.count for x in calls.causes)
    return calls.optimized, [(x.kind, x.count) for x in calls.causes]


def test_each_call_of_a_region_is_counted_under_its_cause():
    model = rewriter.optimize(Stack(), backend="eager")
    assert counted(model) == (0, [])
    model(X), model(X)
    earlier = rewriter.report(model)
    with torch.enable_grad(), warned():
        model(X)
    with torch.compiler.set_stance("force_eager"):
        model(X)
    assert rewriter.find_matches(model, (X,)).calls.optimized == 0
    assert counted(model) == (2 * REGIONS, [("gradients", REGIONS), ("traced", REGIONS)])
    assert (earlier.calls.optimized, earlier.calls.as_written) == (2 * REGIONS, 0)
    report = rewriter.report(model)
    assert json.loads(json.dumps(report.to_dict()))["calls"]["causes"][0]["kind"] == "gradients"
    assert "Calls of regions: 8 optimized, 8 as written" in str(report)


class Masked(Block):
    def forward(self, x, options):
        return super().forward(x * options["mask"] if "mask" in options else x)


class Net(Stack):
    def __init__(self):
        super().__init__(3, Masked)

    def forward(self, x, **options):
        for block in self.blocks:
            x = block(x, options)
        return self.final(x)


@pytest.mark.parametrize("limit", [0, 16])
def test_after_load_each_new_kind_of_call_warns_once_with_what_to_do(tmp_path, monkeypatch, limit):
    monkeypatch.setenv("REWRITER_CACHE_GRAPHS", "0")
    (built := rewriter.optimize(Net(), backend="eager"))(X[:1])
    rewriter.save(built, tmp_path / "file")
    stop_sharing()
    model = rewriter.load(Net(), tmp_path / "file", max_compiles=limit)
    with warned() as messages:
        for batch in (2, 3):
            model(torch.randn(batch, 3, 16)), model(X[:1], mask=torch.ones(16)), model(X[:1])
    batch, mask = messages
    assert "axis 0 of x was 1, and is 2 or more now" in batch and "it takes options.mask" in mask
    report = rewriter.report(model)
    for text in (batch, mask, " ".join(str(report).split())):
        assert "Make this call before `save`" in text and "Raise" not in text
    assert len([x for x in report.fallbacks if x.module == "blocks.0"]) == 2
    as_written = [("recompiles", 2 * REGIONS), ("recompiles", 2 * 3)]
    assert counted(model) == ((6 * REGIONS, []) if limit else (2 * REGIONS + 2, as_written))


def test_at_the_limit_on_traces_a_second_cause_is_told_too(monkeypatch):
    monkeypatch.setattr("rewriter.frontend.tracer._LEAST_TRACES", 1)
    (model := rewriter.optimize(Masked(), backend="eager", max_compiles=1))(X[:1], {})
    with warned() as messages:
        for batch in (2, 3, 4):
            model(torch.randn(batch, 3, 16), {}), model(X[:1], {"mask": torch.ones(16)})
    assert len(messages) == len(rewriter.report(model).fallbacks) == 2
    assert all("Raise `max_compiles`" in x and "`save`" not in x for x in messages)
    assert counted(model) == (1, [("recompiles", 3), ("recompiles", 3)])


def test_a_call_in_pieces_is_optimized_unless_a_piece_finds_no_graph():
    def function(x, name):
        y = F.rms_norm(x, [16])
        torch._dynamo.graph_break()
        return getattr(F, name)(y) + 1

    model = rewriter.optimize(Function(function), backend="eager", max_compiles=1)
    with warned():
        for name in ("relu", "silu", "relu"):
            model(X, name)
    assert counted(model) == (2, [("recompiles", 1)])


def test_a_pipeline_s_counts_may_be_read_while_threads_call_it():
    pipe = rewriter.optimize(SimpleNamespace(transformer=Stack(), transformer_2=Stack()), backend="eager")
    pipe.transformer(X), pipe.transformer_2(X)
    with warned(), ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(torch.no_grad()(pipe.transformer), X) for _ in range(100)]
        calls += [pool.submit(pipe.transformer_2, X) for _ in range(20)]  # a new thread has gradients on
        seen = [rewriter.report(pipe).calls.optimized for _ in range(10)]
    assert seen == sorted(seen) and not any(x.exception() for x in calls)
    assert counted(pipe) == (102 * REGIONS, [("gradients", 20 * REGIONS)])
    assert rewriter.report(pipe).calls.causes[0].component == "transformer_2"


def test_a_poll_outlasts_a_change_to_the_model():
    def add_an_adapter(*args):
        del block.norm.named_modules
        block.adapter = torch.nn.Identity()
        return block.norm.named_modules(*args)

    (block := rewriter.optimize(Block(), backend="eager"))(X)
    block.norm.named_modules = add_an_adapter
    assert counted(block) == (1, []) and hasattr(block, "adapter")


def test_endless_causes_take_no_endless_memory():
    counters = Counters()
    for n in range(1000):
        counters.count_as_written(Fallback(Kind.RECOMPILES, f"self.a{n} has changed"))
    calls = counters.read()
    assert (calls.as_written, len(calls.causes)) == (1000, MOST_CAUSES + 1)


@pytest.mark.parametrize(
    ("one", "other", "is_the_same"),
    [
        ("axis 1 of x was 3, and is 17", "axis 1 of text was 4, and is 9", True),
        ("self.mode is no longer 'a'", "self.mode is no longer 'b'", True),
        ("it takes q.lora_A.ink.weight", "it takes q.lora_A.oil.weight", True),
        ("an error of 1.5e-03", "an error of 0.25", True),
        ("axis 1 of x was 3, and is 4", "axis 0 of x was 3, and is 4", False),
        ("the dtype of x was float32, and is float16", "the dtype of x was float32, and is float64", False),
        ("a break at net.py:12", "a break at net.py:40", False),
        ("self.mode is no longer 1", "self.scale is no longer 1", False),
    ],
)
def test_which_reasons_are_one_cause(one, other, is_the_same):
    assert (Fallback(Kind.LATE, one).cause == Fallback(Kind.LATE, other).cause) == is_the_same


@pytest.mark.parametrize(
    ("guard", "words"),
    [
        ("2 <= L['args'][1].size()[0]  # why", "axis 0 of x was 2 or more, and is less now"),
        ("args[1].size()[1] == kwargs['y'].size()[0]", "axis 1 of x was as long as axis 0 of y, and is not now"),
        ("64*args[1].size()[1]*args[1].size()[2] <= 80", "axis 1 of x was of a size that the code treats otherwise"),
        ("args[1].stride()[0] == 16*args[1].size()[1]", "x lies otherwise in memory"),
        ("not ___dict_contains('mask', kwargs['options'])", "options now has 'mask'"),
        ("not args[0]._modules['norm']._forward_hooks", "the hooks of self.norm have changed"),
        ("___check_something(args[0].table, 7)", "self.table has changed"),
        ("___check_something()", "something that its code reads has changed"),
    ],
)
def test_a_guard_is_told_in_words(guard, words):
    assert causes.of_guard(f"0/1: {guard}", ["self", "x"]) == words
