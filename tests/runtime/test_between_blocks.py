"""The model's own code runs between the blocks, and may do anything there. Nothing of ours outlives a block's call."""

import copy
import ctypes
import itertools
import sys
import threading

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as dispatch_modes
from torch.utils.flop_counter import FlopCounterMode

import rewriter
from rewriter import ops
from rewriter.extend import Kernel, Platform
from rewriter.ir.prologue import hoisted

made = []


@torch.library.custom_op("test_between_blocks::noted", mutates_args=())
def noted(table: torch.Tensor) -> torch.Tensor:
    made.append(table.shape)
    return table.clone()


noted.register_fake(torch.empty_like)


class Hoisting(Platform):
    name = device_type = "hoisting"

    def kernels(self, target):
        def rope(x, cos, sin, interleaved):
            ones = hoisted(noted(torch.ones(())))
            return ops.rope.plain(x, hoisted(noted(cos)), hoisted(noted(sin)), interleaved) * ones

        return [Kernel("hoisted", ops.rope, rope)]


@pytest.fixture(autouse=True)
def platform(monkeypatch):
    rewriter.register_platform(Hoisting())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x, cos, sin):
        return ops.rope(self.linear(x), cos, sin, False) + ops.rope(x, cos, sin, False)


class Model(nn.Module):
    def __init__(self, between=lambda cos: None):
        super().__init__()
        self.blocks, self.between = nn.ModuleList(Block() for _ in range(3)), between

    def forward(self, x):
        cos, sin = x[0].cos(), x[0].sin()
        for block in self.blocks:
            x = block(x, cos, sin)
            self.between(cos)
        return x


def test_a_table_is_made_once_in_each_block_and_a_constant_only_once():
    model, x = rewriter.optimize(Model(), "hoisting", strict=True), torch.randn(2, 4, 8)
    model(x)
    made.clear()
    model(x)
    assert made == [(4, 8)] * 2 * 3


def in_a_thread(cos):
    thread = threading.Thread(target=torch.inference_mode(cos.is_inference())(cos.neg_))
    thread.start()
    thread.join()


WRITES = {
    "in place": lambda cos: cos.mul_(-0.5),
    "through data": lambda cos: cos.data.add_(1),
    "through NumPy": lambda cos: cos.numpy().__iadd__(1),
    "through a pointer": lambda cos: ctypes.memset(cos.data_ptr(), 0, 32),
    "by another thread": in_a_thread,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_any_write_between_blocks_is_seen(mode):
    reference, x = Model(), torch.randn(2, 4, 8)
    model = rewriter.optimize(copy.deepcopy(reference), "hoisting", check=False)
    for write in WRITES.values():
        model.between = reference.between = write
        with mode():
            torch.testing.assert_close(model(x), reference(x))
    assert rewriter.report(model).counts["rope"] == 6


class Rotating(nn.Module):
    def forward(self, x, table):
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (4, 2))) * table).flatten(-2)


def test_a_conjugated_table_is_another_table():
    model, x = rewriter.optimize(Rotating(), backend="eager", check=False), torch.randn(4, 8)
    table = torch.randn(4, 4, dtype=torch.cfloat)
    for each in (table, table.conj(), table):
        torch.testing.assert_close(model(x, each), Rotating()(x, each))


def interrupt(*args):
    raise KeyboardInterrupt


@pytest.mark.parametrize(("between", "error"), [(lambda cos: 1 / 0, ZeroDivisionError), (interrupt, KeyboardInterrupt)])
def test_a_first_call_that_fails_leaves_no_mode_on(between, error):
    with pytest.raises(error):
        rewriter.optimize(Model(between), "hoisting")(torch.randn(2, 4, 8))
    assert dispatch_modes() == []


def interrupted_at(point, run):
    """Python takes a signal as a function begins. Returns whether there were that many of ours."""
    calls, in_ours = itertools.count(), ("rewriter.frontend.glue", "rewriter.runtime.region", "rewriter._torch")

    def trace(frame, event, argument):
        if frame.f_globals.get("__name__", "").startswith(in_ours) and next(calls) == point:
            raise KeyboardInterrupt

    try:
        sys.settrace(trace)
        run()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return next(calls) > point


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_point_of_the_recorded_call_leaves_no_mode_on():
    reference, x = Model(), torch.randn(2, 4, 8)
    del reference.blocks[2]
    model = rewriter.optimize(copy.deepcopy(reference), "hoisting")
    model(x)
    session = model._rewriter_session
    for point in itertools.count():
        session.step_aside()
        session.callers[""].start_afresh()
        session.install()  # as before the first call, but with no trace left to make
        was_interrupted = interrupted_at(point, lambda: model(x))
        assert dispatch_modes() == []
        if not was_interrupted:
            break
    assert point > 50
    torch.testing.assert_close(model(x), reference(x))


def test_the_models_forward_stays_its_own():
    model, x = rewriter.optimize(Model(), "hoisting"), torch.randn(2, 4, 8)
    assert model.forward.__func__ is Model.forward and not model._forward_hooks
    other, reference = copy.copy(model), rewriter.restore(copy.deepcopy(model))
    other.between = reference.between = WRITES["in place"]
    torch.testing.assert_close(other(x), reference(x))
    with pytest.warns(rewriter.RewriteWarning, match="another tool"):
        torch.testing.assert_close(torch.export.export(model, (x,), strict=False).module()(x), model(x))


def test_other_tools_work_between_the_blocks():
    graphs, counter = [], FlopCounterMode(display=False)
    compiled = torch.compile(lambda x: x.tan(), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)

    def between(cos):
        with counter:
            cos @ cos.T
        if hasattr(torch.utils._python_dispatch.TorchDispatchMode, "ignore_compile_internals"):
            compiled(cos)
            assert graphs

    rewriter.optimize(Model(between), "hoisting", strict=True)(torch.randn(2, 4, 8))
    assert counter.get_total_flops() == 2 * 4 * 8 * 4


def test_two_threads_make_the_first_call():
    barrier, results = threading.Barrier(2, timeout=60), {}
    reference, inputs = Model(), torch.randn(2, 2, 4, 8)
    model = rewriter.optimize(copy.deepcopy(reference), "hoisting")
    model.between = lambda cos: barrier.wait()
    run = torch.no_grad()(lambda i: results.update({i: model(inputs[i])}))
    threads = [threading.Thread(target=run, args=[i]) for i in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    torch.testing.assert_close([results[0], results[1]], [reference(x) for x in inputs])
