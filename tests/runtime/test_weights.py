"""What a server does to a model's weights between requests: it swaps them, and adds adapters under ever new names."""

import copy
import gc
import warnings
from collections import Counter, OrderedDict

import peft
import pytest
import torch
import torch.nn.functional as F
from helpers import Function, Spy
from torch import nn
from torch._dynamo.guards import GuardManagerWrapper
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.utils import parametrize
from torch.testing import assert_close
from toys import COUNTS, Block, Stack

import rewriter
from rewriter import RewriteWarning

X = torch.linspace(-1, 2, 96).view(2, 3, 16)


@pytest.fixture
def no_collector():
    """A weak reference that only waits for the collector stops a swap too."""
    gc.disable()
    yield
    gc.enable()


def origins(model):
    return [made.origin for made in rewriter.report(model).compiles if made.module.startswith("blocks")]


def swap(model, change):
    for weight in model.parameters():
        torch.utils.swap_tensors(weight, nn.Parameter(change(weight.detach())))


class Breaking(Block):
    def forward(self, x):
        x = self.norm(x)
        torch._dynamo.graph_break()
        return self.mlp(x)


class Uncapturable(Block):
    def forward(self, x):
        self.norm.weight.data = self.norm.weight.data * 1
        return super().forward(x)


class WithGlue(Stack):
    def forward(self, x):
        return super().forward(x * self.final.weight)


@pytest.mark.filterwarnings("ignore::rewriter.RewriteWarning")
@pytest.mark.parametrize(
    ("block", "options"),
    [
        *((block, {}) for block in (Block, Breaking, Uncapturable)),
        (Block, {"precision": "int8"}),
        pytest.param(Block, {"backend": "inductor"}, marks=pytest.mark.slow),
    ],
)
def test_weights_can_be_swapped(block, options, no_collector):
    plain = WithGlue(2, block)
    model = rewriter.optimize(copy.deepcopy(plain), **{"backend": "eager", **options})
    for _ in range(2):
        assert_close(model(X), plain(X))
        swap(model, lambda x: x * 1.5), swap(plain, lambda x: x * 1.5)


def test_a_weight_that_is_swapped_for_one_of_another_layout():
    def insisting(graph, examples):
        def run(*inputs):
            assert [x.stride() for x in inputs if isinstance(x, nn.Parameter)] == strides
            return graph(*inputs)

        strides = [x.stride() for x in examples if isinstance(x, nn.Parameter)]
        return run

    model = rewriter.optimize(Block(), backend=insisting, strict=True)
    expected = model(X)
    swap(model, lambda x: x.t().contiguous().t())
    assert_close(model(X), expected)


def add_lora(model, name, alpha=2, rank=2):
    torch.manual_seed(len(name))
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=["mlp.0"], init_lora_weights=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        peft.inject_adapter_in_model(config, model, name).eval()


def on_layers(model, method, name):
    for layer in [x for x in model.modules() if isinstance(x, peft.tuners.lora.LoraLayer)]:
        getattr(layer, method)(name)


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr("rewriter.frontend.tracer._LEAST_TRACES", 3)
    monkeypatch.setattr("rewriter.frontend.tracer._SPARE_NAMINGS", 2)
    monkeypatch.setattr("rewriter.cache.artifacts._MOST_COPIES", 2)


def what_traces_hold():
    for _ in range(2):
        gc.collect()
    return Counter(type(x) for x in gc.get_objects() if type(x) in (torch.fx.Graph, ShapeEnv, GuardManagerWrapper))


def test_a_new_name_for_each_request_costs_no_compile_and_no_memory(low_limits):
    plain, graphs = Stack(2), []
    model = rewriter.optimize(copy.deepcopy(plain), backend=(spy := Spy()), max_compiles=3, strict=True)
    for request in range(9):
        for each in (plain, model):
            add_lora(each, name := f"customer_{request}", alpha=2 + request)
        assert_close(model(X), plain(X))
        report = rewriter.report(model)
        for each in (plain, model):
            on_layers(each, "delete_adapter", name)
        graphs += [what_traces_hold()] if request in (5, 8) else []
    assert (report.counts, report.as_written, report.fallbacks) == ({"rms_norm": 3, "gelu_mlp": 2}, [], [])
    assert origins(model).count("compiled") == 2  # the second takes the strength as an input
    assert len(spy.graphs) == 3 and graphs[1] <= graphs[0]


def test_adapters_that_stay_loaded_are_traced_once_each(low_limits):
    plain, names = Stack(2), ["a", "bb", "ccc", "dddd", "eeeee"]
    for name in names:
        add_lora(plain, name)
    model = rewriter.optimize(copy.deepcopy(plain), backend="eager", max_compiles=1, strict=True)
    for name in names * 2:
        on_layers(plain, "set_adapter", name), on_layers(model, "set_adapter", name)
        assert_close(model(X), plain(X))
    assert origins(model) == ["compiled"] + ["shared"] * 4


def test_other_traces_still_reach_the_limit(low_limits):
    model = rewriter.optimize(
        Function(lambda x, tag: F.rms_norm(x, [16]) if tag else x), backend="eager", max_compiles=1
    )
    with pytest.warns(RewriteWarning, match="its 1 compiles"):
        for tag in "abcd":
            assert_close(model(X, tag), F.rms_norm(X, [16]))
    assert len(rewriter.report(model).compiles) == 3


class Scaling(nn.Module):
    def forward(self, weight):
        return weight * 2


class Shifting(nn.Module):
    def forward(self, weight):
        return weight + 1


class Gained(Block):
    def __init__(self, width):
        super().__init__(width)
        self.gain = nn.Parameter(torch.randn(width))
        parametrize.register_parametrization(self, "gain", Scaling())
        parametrize.register_parametrization(self.mlp[0], "weight", Scaling())
        nn.utils.parametrizations.weight_norm(self.mlp[2])

    def forward(self, x):
        return super().forward(x) * self.gain


def test_parametrized_blocks_share_a_trace_as_long_as_they_are_alike():
    plain, model = ((torch.manual_seed(0), Stack(3, Gained))[1] for _ in range(2))
    rewriter.optimize(model, backend="eager", strict=True)
    assert_close(model(X), plain(X))
    assert (origins(model), rewriter.report(model).counts) == (["compiled"], COUNTS)
    for change in (
        lambda block: parametrize.register_parametrization(block.mlp[0], "bias", Shifting()),
        lambda block: parametrize.register_parametrization(block.mlp[2], "weight", Shifting()),
        lambda block: setattr(type(block.mlp[2]), "forward", lambda self, x: x[..., :16]),
        lambda block: parametrize.remove_parametrizations(block.mlp[0], "weight", leave_parametrized=False),
    ):
        change(plain.blocks[1]), change(model.blocks[1])
        assert_close(model(X), plain(X))


class Packing(Block):
    """As bitsandbytes does on some CPUs."""

    is_packed = False

    def forward(self, x):
        if not self.is_packed:
            self.norm.weight.data, self.is_packed = self.norm.weight.data * 2, True
        return super().forward(x)


def test_a_weight_that_is_packed_on_the_first_call():
    plain = Stack(3, Packing)
    model = rewriter.optimize(copy.deepcopy(plain), backend="eager", strict=True)
    for _ in range(2):
        assert_close(model(X), plain(X))
        report = rewriter.report(model)
        assert (report.counts, report.as_written, origins(model)) == (COUNTS, [], ["compiled"])


class PackingAndCounting(Packing):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x if self.calls % 2 == 0 else super().forward(x)


@pytest.mark.filterwarnings("ignore::rewriter.RewriteWarning")
def test_looking_ahead_after_packing_leaves_no_trace():
    model = rewriter.optimize(copy.deepcopy(plain := Stack(2, PackingAndCounting)), backend="eager")
    for _ in range(3):
        assert_close(model(X), plain(X))
    assert model.blocks[0].calls == 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_quantized_weights_move_and_share_a_graph_only_with_their_like():
    ao = pytest.importorskip("torchao.quantization")
    plain = Stack(3)
    for block, granularity in zip(plain.blocks, [ao.PerRow(), ao.PerRow(), ao.PerTensor()], strict=True):
        ao.quantize_(block, ao.Int8WeightOnlyConfig(granularity=granularity))
    model = rewriter.optimize(copy.deepcopy(plain), backend="eager", strict=True)
    for name in ("a", "bb"):
        for block in (*plain.blocks, *model.blocks):
            block.mlp = nn.Sequential(OrderedDict((f"{name}{i}", x) for i, x in enumerate(block.mlp)))
        assert_close(model.to("cpu")(X), plain(X))
    assert sorted(origins(model)) == ["compiled"] * 2 + ["shared"] * 2
