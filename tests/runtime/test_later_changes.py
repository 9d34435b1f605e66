"""Whatever is done to a model after its first call shows in the next one, as it does in eager."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Function
from torch import nn
from torch.testing import assert_close
from toys import COUNTS, Block, Stack

import rewriter
from rewriter import RewriteWarning

X = torch.linspace(-1, 2, 64).view(4, 16)
GAIN = 2.0


@torch.compiler.allow_in_graph
def unseen(x):
    return x * GAIN


class Processor:
    def __call__(self, x):
        return self.helper(x) + self.static(x) + self.of_class(x)

    @classmethod
    def of_class(cls, x):
        return x.exp()

    def helper(self, x):
        return x.sin()

    @staticmethod
    def static(x):
        return x.cos()


class Base(nn.Module):
    def forward(self, x):
        return x.relu() * self.factor

    @property
    def factor(self):
        return 2


class Inner(Base):
    pass


class Patched(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.inner, self.linear, self.processor, self.breaks = Inner(), nn.Linear(16, 16), Processor(), breaks

    def forward(self, x):
        x = F.rms_norm(x, [16])
        if self.breaks:
            torch._dynamo.graph_break()
        return unseen(self.processor(F.silu(self.linear(self.inner(x))))).softmax(-1) - torch.tanh(x)


def other(self, x):
    return x.abs()


PATCHES = {
    "an inherited forward": (Base, "forward", other),
    "a new override": (Inner, "forward", other),
    "a module's __call__": (Inner, "__call__", other),
    "a forward's code": (Base.forward, "__code__", other.__code__),
    "a library's forward": (nn.Linear, "forward", other),
    "a property": (Base, "factor", property(lambda self: 3)),
    "an object's __call__": (Processor, "__call__", other),
    "an object's method": (Processor, "helper", other),
    "a class method's code": (Processor.of_class.__func__, "__code__", other.__code__),
    "a static method": (Processor, "static", staticmethod(torch.abs)),
    "a function of torch's": (torch, "tanh", torch.abs),
    "one that a library calls": (F, "linear", lambda x, weight, bias: x @ weight),
    "one that is not traced into": (torch._C._nn, "silu", torch.abs),
    "a tensor's method": (torch.Tensor, "softmax", lambda x, axis: x.abs()),
    "a tensor's operator": (torch.Tensor, "__sub__", lambda x, y: x + y),
    "a global that untraced code reads": (__import__(__name__), "GAIN", 3.0),
}


@pytest.mark.filterwarnings("ignore::rewriter.RewriteWarning")
@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch(name, breaks, monkeypatch):
    plain = Patched(breaks)
    model = rewriter.optimize(copy.deepcopy(plain), backend="eager", check=False)
    before = model(X)
    with monkeypatch.context() as patch:
        patch.setattr(*PATCHES[name])
        assert_close(model(X), plain(X))
        assert not torch.allclose(plain(X), before)
    assert_close(model(X), before)
    assert rewriter.report(model).counts == {"rms_norm": 1}


HOOKS = {
    "before": lambda: nn.modules.module.register_module_forward_pre_hook(lambda module, args: args[0] + 1),
    "after": lambda: nn.modules.module.register_module_forward_hook(lambda module, args, out: out * 2),
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_global_hook(name):
    plain = Stack(2)
    model = rewriter.optimize(copy.deepcopy(plain), backend="eager", check=False, strict=True)
    model(X)
    with HOOKS[name](), pytest.warns(RewriteWarning, match="a hook for all modules"):
        assert_close(model(X), plain(X))
    assert_close(model(X), plain(X))
    assert not rewriter.report(model).as_written


def by_hand(module):
    vars(twin := object.__new__(type(module))).update(vars(module))
    return twin


COPIES = {"copy": copy.copy, "replica": lambda module: module._replicate_for_data_parallel(), "by hand": by_hand}


@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize("build", [Block, Stack])
@pytest.mark.parametrize("name", COPIES)
def test_a_shallow_copy_runs_its_own_parts(name, build, precision):
    model, other = rewriter.optimize(build(), backend="eager", precision=precision), build()
    for each in (model, pickle.loads(pickle.dumps(model))):
        twin = COPIES[name](each)
        twin._modules = other._modules
        assert_close(twin(X) if name == "by hand" else twin.forward(X), other(X))
        assert_close(twin(X), other(X))
        each(X)
        assert rewriter.report(each).counts == (COUNTS if build is Stack else {"rms_norm": 1, "gelu_mlp": 1})


def test_a_module_that_borrows_a_forward_is_no_copy():
    model, borrower = rewriter.optimize(Block(), backend="eager"), Block()
    borrower.forward = model.forward
    assert_close(borrower(X), model(X))


@pytest.mark.parametrize("rows", [slice(0, 4), slice(2, 6)])
def test_inputs_that_come_to_overlap_with_storages_of_their_own(rows):
    def function(a, b):
        before = F.rms_norm(b, [16])
        a.add_(1)
        return before + F.rms_norm(b, [16])

    def pair():
        array = np.linspace(-1, 1, 96, dtype="f").reshape(6, 16)
        return torch.from_numpy(array[:4]), torch.from_numpy(array[rows])

    model = rewriter.optimize(Function(function), backend="aot_eager")
    model(X.clone(), X.clone())
    with pytest.warns(RewriteWarning, match="shares memory"):
        assert_close(model(*pair()), function(*pair()))


class Shifted(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return torch.add(result, 1) if func is torch.sin else result


class Marked(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore::rewriter.RewriteWarning")
@pytest.mark.parametrize("kind", [Shifted, Marked])
@pytest.mark.parametrize("where", ["argument", "attribute", "inside"])
def test_a_subclass_that_keeps_its_class(kind, where):
    weight = torch.randn(16).as_subclass(kind)

    def function(x):
        x = x * weight if where == "attribute" else x.as_subclass(kind) if where == "inside" else x
        return torch.sin(F.rms_norm(torch.sin(x), [16]))

    model, x = rewriter.optimize(Function(function), backend="eager"), X.as_subclass(kind) if where == "argument" else X
    result = model(x)
    assert where == "inside" or rewriter.report(model).fallbacks
    assert type(result) is kind and torch.allclose(result, function(x))
