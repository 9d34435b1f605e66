"""A request's time limit reaches the caller wherever it strikes, and the next request knows nothing of it."""

import copy
import ctypes
import faulthandler
import signal
import sys
import threading
from contextlib import suppress

import pytest
import torch
from torch.testing import assert_close
from toys import Block, Stack

import rewriter
from rewriter import RewriteWarning

X = torch.linspace(-1, 2, 96).view(2, 3, 16)


class TimeIsUp(RuntimeError):
    pass


def time_is_up(*_):
    raise TimeIsUp("too long")


@pytest.fixture(autouse=True)
def handler():
    before = signal.signal(signal.SIGUSR1, time_is_up)
    yield
    assert signal.signal(signal.SIGUSR1, before) is time_is_up


def by_signal():
    signal.raise_signal(signal.SIGUSR1)


def swallowed():
    with suppress(Exception):
        by_signal()


def from_a_thread():
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(threading.get_ident()), ctypes.py_object(TimeIsUp))
    for _ in range(1000):
        pass


class Striking:
    """A backend that strikes once, at the given step: 0 is the compile, and 1 its graph's first run."""

    def __init__(self, strike, step):
        self.strike, self.steps_left = strike, step

    def step(self):
        self.steps_left -= 1
        if self.steps_left == -1:
            self.strike()

    def __call__(self, graph, examples):
        self.step()
        return lambda *inputs: (self.step(), graph(*inputs))[1]


def assert_leaves_no_mark(model, plain):
    with pytest.raises(TimeIsUp):
        model(X)
    assert_close(model(X), plain(X))
    report = rewriter.report(model)
    assert (report.counts, report.fallbacks, report.as_written) == ({"rms_norm": 3, "gelu_mlp": 2}, [], [])


@pytest.mark.parametrize(
    ("strike", "step"),
    [*((strike, step) for strike in (by_signal, from_a_thread) for step in (0, 1, 2)), (swallowed, 0)],
)
def test_in_a_compile_a_check_or_a_later_run(strike, step):
    plain = Stack(2)
    assert_leaves_no_mark(rewriter.optimize(copy.deepcopy(plain), backend=Striking(strike, step)), plain)


@pytest.mark.parametrize("strike", [by_signal, from_a_thread])
def test_in_a_trace(strike):
    strikes = [strike]

    @torch.compiler.allow_in_graph
    def slow(x):
        while strikes:
            strikes.pop()()
        return x + 0

    class Slow(Block):
        def forward(self, x):
            return super().forward(slow(x))

    plain = Stack(2, Slow)
    assert_leaves_no_mark(rewriter.optimize(copy.deepcopy(plain), backend="eager"), plain)


def test_an_import_is_not_cut_short(tmp_path, monkeypatch):
    (tmp_path / "late_import.py").write_text("import signal\nsignal.raise_signal(signal.SIGUSR1)\nis_whole = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    plain, backend = Stack(2), Striking(lambda: __import__("late_import"), 0)
    assert_leaves_no_mark(rewriter.optimize(copy.deepcopy(plain), backend=backend), plain)
    assert sys.modules.pop("late_import").is_whole


def test_a_backends_own_error_is_no_interrupt_even_while_one_is_handled():
    def fail():
        raise TimeoutError

    plain = Stack(2)
    model = rewriter.optimize(copy.deepcopy(plain), backend=Striking(fail, 0))
    try:
        by_signal()
    except TimeIsUp:
        with pytest.warns(RewriteWarning, match="compiling failed: TimeoutError"):
            assert_close(model(X), plain(X))


def test_a_native_handler_outlives_a_trace(tmp_path):
    earlier = signal.signal(signal.SIGUSR2, lambda *_: None)
    with (dump := tmp_path / "dump").open("w") as file:
        faulthandler.register(signal.SIGUSR2, file, chain=True)
        try:
            rewriter.optimize(Block(), backend="eager")(X)
            signal.raise_signal(signal.SIGUSR2)
        finally:
            faulthandler.unregister(signal.SIGUSR2)
            signal.signal(signal.SIGUSR2, earlier)
    assert "test_a_native_handler" in dump.read_text()
