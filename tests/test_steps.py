"""Blocks share work within one call of the model, and only while its inputs are unchanged."""

import copy
import pickle
import threading

import pytest
import torch
from rewriter.engine.step import Step
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import FlopCounterMode

import rewriter
from rewriter import ops
from rewriter.engine.prologue import hoisted
from rewriter.extend import Kernel, Platform
from rewriter.platforms import registry

made = []
both_modes = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


@torch.library.custom_op("test_steps::noted", mutates_args=())
def noted(table: torch.Tensor) -> torch.Tensor:
    made.append(table.shape)
    return table.clone()


noted.register_fake(torch.empty_like)


class Sharing(Platform):
    name = device_type = "sharing"

    def kernels(self, target):
        def rope(x, cos, sin, interleaved):
            return ops.rope.plain(x, hoisted(noted(cos)), hoisted(noted(sin)), interleaved)

        return [Kernel("shared", ops.rope, rope)]


@pytest.fixture(autouse=True)
def platform(monkeypatch):
    monkeypatch.setattr(registry, "_registered", [Sharing()])
    monkeypatch.setattr(Step, "has_met_compiled_code", False)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x, cos, sin):
        return ops.rope(self.linear(x), cos, sin, False)


class Writer(nn.Module):
    """A region of its own, which writes to what the blocks read."""

    def __init__(self, breaks):
        super().__init__()
        self.breaks = breaks

    def forward(self, cos):
        if self.breaks:
            torch._dynamo.graph_break()
        cos.copy_(ops.rms_norm(cos, None, 0.1))


class Model(nn.Module):
    def __init__(self, between=lambda model, cos: None):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.writer, self.breaking_writer, self.between = Writer(False), Writer(True), between

    def forward(self, x):
        cos, sin = x[0].cos(), x[0].sin()
        for block in self.blocks:
            x = block(x, cos, sin)
            self.between(self, cos)
        return x


def tables_made(model, x):
    made.clear()
    model(x)
    return len(made)


@both_modes
def test_work_is_done_once_in_each_step(mode):
    model = rewriter.optimize(Model(lambda model, cos: (cos + 1).mul_(2)), "sharing", strict=True)
    with mode():
        assert [tables_made(model, torch.randn(2, 4, 8)) for _ in range(2)] == [2, 2]
        assert tables_made(copy.deepcopy(model), torch.randn(2, 4, 8)) == 2
    assert _get_current_dispatch_mode_stack() == []


WRITES = {
    "in place": lambda model, cos: cos.mul_(-0.5),
    "through a view": lambda model, cos: cos.T[2].zero_(),
    "through data": lambda model, cos: cos.data.add_(1),
    "to data": lambda model, cos: setattr(cos, "data", cos * 2),
    "through DLPack": lambda model, cos: torch.from_dlpack(cos[1:]).mul_(2),
    "from a sparse weight": lambda model, cos: cos.add_(nn.Parameter(torch.eye(4, 8).to_sparse())),
    "as out": lambda model, cos: torch.sin(cos, out=cos),
    "in a list": lambda model, cos: torch._foreach_neg_([cos]),
    "by a batch norm": lambda model, cos: torch.batch_norm(cos + 1, None, None, cos[0], cos[1], True, 0.5, 0.1, False),
    "by another region": lambda model, cos: model.writer(cos),
    "by a region in pieces": lambda model, cos: model.breaking_writer(cos),
}


@both_modes
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.filterwarnings("ignore::rewriter.RewriteWarning")
def test_a_write_between_blocks_is_seen(mode, write):
    reference, x = Model(WRITES[write]), torch.randn(2, 4, 8)
    model = rewriter.optimize(copy.deepcopy(reference), "sharing")
    with mode():
        torch.testing.assert_close(model(x), reference(x))
    assert rewriter.report(model).counts["rope"] == 3


def test_only_the_work_on_what_was_written_is_done_again():
    assert tables_made(rewriter.optimize(Model(WRITES["in place"]), "sharing"), torch.randn(2, 4, 8)) == 3 + 1


def test_blocks_that_are_called_by_hand_share_nothing():
    model, (x, cos, sin) = rewriter.optimize(Model(), "sharing"), torch.randn(3, 4, 8)
    model.blocks[0](x, cos, sin)
    cos.data.neg_()
    torch.testing.assert_close(model.blocks[1](x, cos, sin), Block.forward(model.blocks[1], x, cos, sin))


def interrupt(*args):
    raise KeyboardInterrupt


def test_a_step_that_fails_or_is_interrupted_leaves_nothing_behind():
    model, x = rewriter.optimize(Model(lambda model, cos: 1 / 0), "sharing"), torch.randn(2, 4, 8)
    with pytest.raises(ZeroDivisionError):
        model(x)
    assert _get_current_dispatch_mode_stack() == []
    model.between = interrupt
    with pytest.raises(KeyboardInterrupt):  # no hook hears of that, so the next call ends the step
        model(x)
    model.between = lambda model, cos: None
    assert (tables_made(model, x), _get_current_dispatch_mode_stack()) == (2, [])


def test_the_models_forward_stays_its_own():
    model, x = rewriter.optimize(Model(), "sharing"), torch.randn(2, 4, 8)
    assert model.forward.__func__ is Model.forward
    other = copy.copy(model)
    other.between = WRITES["in place"]
    assert (tables_made(other, x), tables_made(model, x)) == (4, 2)
    with pytest.warns(rewriter.RewriteWarning, match="another tool"):
        torch.testing.assert_close(torch.export.export(model, (x,), strict=False).module()(x), model(x))
    assert not rewriter.restore(model)._forward_hooks


@pytest.mark.skipif(torch.__version__ < "2.9", reason="Dynamo compiles nothing under a dispatch mode")
@both_modes
def test_a_write_by_the_users_own_compiled_code_is_seen(mode):
    def region_bump(x):
        x.add_(1)

    def around_the_dispatcher(graph, example_inputs):
        return lambda *inputs: (inputs[-1].numpy().__iadd__(1), ())[1]

    compiled, x = torch.compile(region_bump, backend=around_the_dispatcher, dynamic=False), torch.randn(2, 4, 8)
    reference = Model(lambda model, cos: compiled(cos.data))
    model = rewriter.optimize(copy.deepcopy(reference), "sharing")
    with mode():
        torch.testing.assert_close(model(x), reference(x))


def test_other_tools_work_between_the_blocks():
    graphs, counter = [], FlopCounterMode(display=False)
    compiled = torch.compile(lambda x: x.tan(), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)

    def between(model, cos):
        with counter:
            cos @ cos.T
        if hasattr(torch.utils._python_dispatch.TorchDispatchMode, "ignore_compile_internals"):
            compiled(cos)
            assert graphs

    assert tables_made(rewriter.optimize(Model(between), "sharing", strict=True), torch.randn(2, 4, 8)) == 2
    assert counter.get_total_flops() == 2 * 4 * 8 * 4


def test_each_thread_has_its_own_step():
    barrier, results = threading.Barrier(2, timeout=60), {}
    reference, inputs = Model(), torch.randn(2, 2, 4, 8)
    model = rewriter.optimize(copy.deepcopy(reference), "sharing")
    model(inputs[0])
    model.between = lambda model, cos: barrier.wait()
    run = torch.no_grad()(lambda i: results.update({i: model(inputs[i])}))
    threads = [threading.Thread(target=run, args=[i]) for i in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    torch.testing.assert_close([results[0], results[1]], [reference(x) for x in inputs])


def test_a_model_that_was_saved_without_steps_gets_them():
    model = rewriter.optimize(Model(between=max), "sharing")
    while model._rewriter_session._hooks:  # as the first release saved it
        model._rewriter_session._hooks.pop().remove()
    loaded = pickle.loads(pickle.dumps(model))
    loaded.between = lambda model, cos: None
    loaded(torch.randn(2, 4, 8))
    assert tables_made(loaded, torch.randn(2, 4, 8)) == 2
    assert not rewriter.restore(loaded)._forward_hooks


class Mapped(Model):
    """Each block gets copies of its arguments, as under a `device_map`."""

    def forward(self, x):
        cos, sin = x[0].cos(), x[0].sin()
        for block in self.blocks:
            own = cos.to("cpu", copy=True), sin.to("cpu", copy=True)
            self.between(cos, own[0])
            x = block(x, *own)
        return x


@both_modes
@pytest.mark.parametrize(
    ("between", "tables"),
    [
        (lambda *_: None, 4),
        (lambda source, _: source.data.mul_(-0.5), 6),
        (lambda _, own: own.data[0].add_(len(own)), 6),
    ],
    ids=["no write", "to the source", "to the copy"],
)
def test_a_copy_stands_for_its_source_until_either_is_written_to(mode, between, tables):
    original, x = Mapped(between), torch.randn(2, 4, 8)
    original.blocks.append(Block())
    model = rewriter.optimize(copy.deepcopy(original), "sharing", strict=True)
    with mode():
        torch.testing.assert_close(model(x), original(x))
        assert tables_made(model, x) == tables
