"""What costs a compile, and what must not."""

import copy
import logging
import os
import pty
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, Spy, assert_within_policy, newer_dynamo
from torch import nn
from torch.testing import assert_close
from toys import COUNTS, Block, Stack

import rewriter
from rewriter import RewriteError, RewriteWarning

X = torch.linspace(-1, 2, 96).view(2, 3, 16)


def origins(model, module="blocks"):
    return [made.origin for made in rewriter.report(model).compiles if made.module.startswith(module)]


class Scaled(nn.Module):
    def __init__(self, function, strength=1.0):
        super().__init__()
        self.function, self.strength = function, strength

    def forward(self, x):
        return self.function(F.rms_norm(x, [16], eps=1e-6), x, self.strength)


USES = {
    "product": lambda y, x, s: x + y * s,
    "sums of floats": lambda y, x, s: (1 - s) * x + y / (s + 2) - s * s,
    "in place": lambda y, x, s: y.mul_(s),
    "alpha": lambda y, x, s: torch.add(x, y, alpha=s),
    "lerp": lambda y, x, s: torch.lerp(x, y, s),
    "clamp": lambda y, x, s: y.clamp(max=s),
    "compared first": lambda y, x, s: x if s == 0 else x + y * s,
    "integers": lambda y, x, s: y + torch.arange(16) * s,
}


@pytest.mark.parametrize(("use", "backend"), [*((use, "eager") for use in USES), ("sums of floats", "inductor")])
def test_a_float_that_changes_costs_one_further_compile(use, backend):
    plain = Scaled(USES[use])
    model = rewriter.optimize(copy.deepcopy(plain), backend=backend, strict=True)
    for plain.strength in (1.0, 0.5, 0.25, -0.1, 1e-3, 1.0):
        model.strength = plain.strength
        assert_close(model(X), plain(X))
    report = rewriter.report(model)
    assert [made.cause for made in report.compiles] == ["it was the first call", "self.strength is no longer 1.0"]
    assert report.counts == {"rms_norm": 1}


def divided(y, x, s):
    try:
        return y * (1 / s)
    except ZeroDivisionError:
        return x


@pytest.mark.parametrize(
    "function",
    [
        lambda y, x, s: y * s if s > 0.4 else x,
        lambda y, x, s: F.leaky_relu(y, s),
        lambda y, x, s: y[:, : int(3 * s) + 1] * s,
        lambda y, x, s: (y, s * 2),
        lambda y, x, s: (torch.add(x, y, alpha=s, out=(z := torch.zeros_like(x))), z)[1],
        lambda y, x, s: x + y * s**2,
        pytest.param(divided, marks=newer_dynamo),
    ],
)
def test_code_that_needs_a_floats_value_gets_it(function):
    plain = Scaled(function)
    model = rewriter.optimize(copy.deepcopy(plain), backend="eager", check=False, strict=True)
    for plain.strength in (1.0, 0.5, 0.3, 0.45, 0.0, 0.9):
        model.strength = plain.strength
        assert_close(model(X), plain(X))


IN_HALVES = {
    **{name: USES[name] for name in ("product", "alpha", "lerp", "clamp")},
    "first": lambda y, x, s: s * x,
    "taken from": lambda y, x, s: s - x.sigmoid(),
    "divided": lambda y, x, s: s / x.exp(),
    "exponent": lambda y, x, s: (x.abs() * 1000) ** s,
    "base": lambda y, x, s: s ** (x * 100),
    "nearly all": lambda y, x, s: torch.lerp(y, x / 100, s),
    "nearly all, in place": lambda y, x, s: y.lerp_(x / 100, s),
}


@pytest.mark.parametrize("use", IN_HALVES)
def test_an_open_float_is_as_precise_as_in_eager(use):
    plain, x = Scaled(IN_HALVES[use]), torch.randn(64, 16).bfloat16()
    model = rewriter.optimize(copy.deepcopy(plain), backend="eager", check=False, strict=True)
    for plain.strength in (0.5, 0.75, 0.9985):
        model.strength = plain.strength
        assert_within_policy(model(x), plain(x), plain(x.float()))


def test_an_open_float_is_not_rounded_to_the_tensors_dtype():
    plain, x = Scaled(lambda y, x, s: x * s), X.bfloat16()
    model = rewriter.optimize(copy.deepcopy(plain), backend="inductor", check=False)
    for plain.strength in (1.0, 0.3, 1.0039):
        model.strength = plain.strength
        assert_close(model(x), plain(x), atol=0, rtol=0)


class Own(Block):
    strength, eps, index, name = 1.0, 1e-6, 0, ""

    def forward(self, x):
        y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
        return x + self.mlp(y) * self.strength


def test_blocks_that_each_hold_another_float_share_a_graph():
    plain = Stack(20, Own)
    for index, block in enumerate(plain.blocks):
        block.strength = 1 / (index + 1)
    model = rewriter.optimize(copy.deepcopy(plain), backend="eager", strict=True)
    assert_close(model(X), plain(X))
    assert origins(model) == ["compiled"] * 2


def test_an_epsilon_stays_a_constant_for_the_rules():
    plain = Stack(3, Own)
    for block, eps in zip(plain.blocks, (1e-6, 1e-2, 1.0), strict=True):
        block.eps, block.strength = eps, eps + 1
    model = rewriter.optimize(copy.deepcopy(plain), backend="eager", check=False, strict=True)
    assert_close(model(X), plain(X))
    assert rewriter.report(model).counts == COUNTS


class Indexed(Block):
    def forward(self, x, tables):
        return super().forward(x) + self.read(self, tables)


def indexed_stack(read):
    model = Function(None)
    model.blocks = nn.ModuleList(Indexed() for _ in range(5))
    for index, block in enumerate(model.blocks):
        block.index, block.name, block.read = index, f"table {index}", read
    return model


def tables_like(x):
    rows = [torch.randn_like(x) for _ in range(5)]
    slots = [Slot(torch.randn_like(x)) for _ in range(5)]
    return {"rows": rows, "slots": slots, "named": {f"table {n}": torch.randn_like(x) for n in range(5)}}


@dataclass
class Slot:
    kept: torch.Tensor


def updating(block, tables):
    slot = tables["slots"][block.index] if block.index < len(tables["slots"]) else None
    slot.kept = slot.kept * 2
    return slot.kept


def catching(block, tables):
    try:
        return tables["rows"][block.index] * sum(1 for _ in tables["rows"])
    except TypeError:
        return 0


READS = {  # each with the graphs that five blocks need
    "by index": (lambda b, t: t["rows"][b.index], 1),
    "by name": (lambda b, t: t["named"][b.name], 1),
    "and written": (updating, 1),
    "and at a fixed place": (lambda b, t: updating(b, t) + t["slots"][3].kept, 2),
    "and at the one before": (lambda b, t: t["rows"][b.index] - t["rows"][b.index - 1], 1),
    "as a number": (lambda b, t: t["rows"][0] * (b.index + 2), 3),
    "and as a number": (lambda b, t: t["rows"][b.index] * (b.index + 1), 5),
    "and in a branch": (lambda b, t: t["rows"][b.index] * (2 if b.index == 3 else 1), 2),
    "and the name compared": (lambda b, t: t["named"][b.name] * (2 if b.name == "table 3" else 1), 2),
    "and the name taken apart": (lambda b, t: t["named"][b.name] * int(b.name[-1]), 5),
    "and gone through": (catching, 1),
}


@pytest.mark.parametrize("name", READS)
def test_blocks_that_differ_in_an_index_or_a_name_share_a_graph(name):
    read, graphs = READS[name]
    plain = indexed_stack(read)
    model = rewriter.optimize(copy.deepcopy(plain), backend="eager", check=False, strict=True)
    for _ in range(2):
        given = copy.deepcopy(expected := tables_like(X))
        for ours, theirs in zip(model.blocks, plain.blocks, strict=True):
            assert_close(ours(X, given), theirs(X, expected))
        assert_close([x.kept for x in given["slots"]], [x.kept for x in expected["slots"]])
    assert origins(model).count("compiled") <= graphs


def by_its_last_letter(block, tables):
    return tables["rows"][int(block.name[-1])]


def test_a_shared_graph_brings_its_guards():
    def fixing(graph, inputs):
        (length,) = (int(x.meta["val"].size(1)) for x in graph.graph.nodes if x.meta.get("label") == "x")
        return lambda *given: [y[:, :length] for y in graph(*given)]

    plain = indexed_stack(by_its_last_letter)
    model = rewriter.optimize(copy.deepcopy(plain), backend=fixing, check=False, strict=True)
    for block, x in [(0, X), (1, X), (1, X.repeat(1, 2, 1))]:
        tables = tables_like(x)
        assert_close(model.blocks[block](x, tables), plain.blocks[block](x, tables))
    assert origins(model) == ["compiled", "shared", "compiled"]


@pytest.mark.parametrize(("options", "origin"), [({}, "shared"), ({"disable": ["gelu_mlp"]}, "compiled")])
def test_two_models_of_one_class_share_graphs_if_their_options_are_the_same(options, origin):
    first, plain = rewriter.optimize(Stack(), backend="eager"), Stack()
    first(X)
    second = rewriter.optimize(copy.deepcopy(plain), backend="eager", **options)
    assert_close(second(X), plain(X))
    rewriter.restore(first)
    assert_close(second(X), plain(X))
    assert origins(second) == [origin]


class Counting(Block):
    def __init__(self, width):
        super().__init__(width)
        self.step, self.maps = 0, []

    def forward(self, x):
        self.step += 1
        y = self.norm(x)
        return x + self.mlp(y) / self.step if self.step % 2 else x + self.mlp(y)


class Keeping(Counting):
    def forward(self, x):
        self.maps.append(x.softmax(-1))
        return super().forward(x)


@pytest.mark.parametrize(("block", "settles"), [(Counting, True), (Keeping, False)])
def test_blocks_that_count_steps_and_keep_maps(block, settles):
    plain = Stack(2, block)
    model, traces = rewriter.optimize(copy.deepcopy(plain), backend="eager", strict=True, check=False), []
    for step in range(8):
        assert_close(model(X + step), plain(X + step))
        traces.append(len(origins(model)))
    for ours, theirs in zip(model.blocks, plain.blocks, strict=True):
        assert_close((ours.step, ours.maps), (theirs.step, theirs.maps))
    assert (traces[-1] == traces[3]) == settles
    assert origins(model).count("compiled") <= 4
    assert rewriter.report(model).counts == {"rms_norm": 3, "gelu_mlp": 2}


def test_a_list_that_is_appended_to_and_then_comes_as_another_argument_too():
    def function(x, log, seen):
        log.append(1)
        return F.rms_norm(x, [16]) * len(seen)

    model = rewriter.optimize(Function(function), backend="eager", check=False)
    for length in range(4):
        model(X, [1] * length, [1] * 4)
    assert_close(model(X, *[[1] * 4] * 2), function(X, *[[1] * 4] * 2))


def test_an_ip_adapters_strength():
    from diffusers.models.attention_processor import Attention, IPAdapterAttnProcessor2_0

    plain = Attention(16, 16, heads=1, dim_head=16, processor=IPAdapterAttnProcessor2_0(16, 16))
    model = rewriter.optimize(copy.deepcopy(plain), backend="eager", strict=True)
    for strength in (1.0, 0.3, 0.7, 0.2):
        plain.processor.scale = model.processor.scale = [strength]
        given = X, (X + 1, [X[:, None] + 2])
        assert_close(model(*given), plain(*given))
    assert len(rewriter.report(model).compiles) == 2


def flux():
    from diffusers import FluxTransformer2DModel

    sizes = {"in_channels": 16, "attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32}
    return FluxTransformer2DModel(
        num_layers=0, num_single_layers=2, pooled_projection_dim=32, axes_dims_rope=(4, 6, 6), **sizes
    ).eval()


@pytest.mark.filterwarnings("ignore::rewriter.RewriteWarning")
@pytest.mark.parametrize("name", ["PyramidAttentionBroadcastConfig", "FasterCacheConfig", "TaylorSeerCacheConfig"])
def test_a_step_cache_inside_the_block_settles(name):
    import diffusers

    now = {"t": 0}
    timed = {"spatial_attention_block_skip_range": 2, "current_timestep_callback": lambda: now["t"]}
    settings = {
        "PyramidAttentionBroadcastConfig": timed,
        "FasterCacheConfig": {**timed, "is_guidance_distilled": True, "attention_weight_callback": lambda _: 0.5},
        "TaylorSeerCacheConfig": {"cache_interval": 2, "disable_cache_before_step": 1},
    }
    plain, traces = flux(), []
    model = rewriter.optimize(copy.deepcopy(plain), backend="eager")
    for each in (plain, model):
        each.enable_cache(getattr(diffusers, name)(**settings[name]))
    for step in range(12):
        now["t"], results = 700 - 20 * step, []
        inputs = torch.randn(2, 12, 16), torch.randn(2, 7, 32), torch.randn(2, 32), torch.rand(2)
        for each in (model, plain):
            with each.cache_context("cond"):
                results.append(each(*inputs, torch.ones(12, 3), torch.zeros(7, 3), return_dict=False))
        assert_close(*results, atol=2e-2, rtol=0) if "Taylor" in name else assert_close(*results)  # it keeps bf16
        traces.append(len(origins(model, "single")))
    report = rewriter.report(model)
    assert traces[-1] == traces[-5] and not report.as_written
    assert report.counts["attention"] == 2 and report.counts["modulated_norm"] >= 2


class Chosen(Block):
    activation = "relu"

    def forward(self, x):
        return getattr(F, self.activation)(super().forward(x))


def test_at_the_limit_the_graphs_that_exist_keep_running():
    plain = Stack(3, Chosen)
    model = rewriter.optimize(copy.deepcopy(plain), backend="eager", max_compiles=2)
    with pytest.warns(RewriteWarning, match=r"its 2 compiles .*self\.activation is no longer 'silu'"):
        for activation in ("relu", "silu", "mish", "relu"):
            for block in (*plain.blocks, *model.blocks):
                block.activation = activation
            assert_close(model(X), plain(X))
            report = rewriter.report(model)
            assert len(report.as_written) == (3 if activation == "mish" else 0)
    assert (report.counts, origins(model)) == (COUNTS, ["compiled"] * 2)
    assert "Graphs: 4 compiled in" in str(report) and "self.activation is no longer 'relu'" in str(report)


def test_the_limit_holds_for_a_graph_in_pieces():
    def function(x, name):
        y = F.rms_norm(x, [16])
        torch._dynamo.graph_break()
        return getattr(F, name)(y) + 1

    model = rewriter.optimize(Function(function), backend=(spy := Spy()), max_compiles=1)
    with pytest.warns(RewriteWarning):
        for name in ("relu", "silu", "mish", "relu"):
            assert_close(model(X, name), function(X, name))
    report = rewriter.report(model)
    assert (len(spy.graphs), report.counts) == (2, {"rms_norm": 1})
    assert {note.kind for note in report.fallbacks} == {"graph break", "recompiles"}


def test_with_no_compile_allowed_strict_raises():
    with pytest.raises(RewriteError, match="compiling is forbidden"):
        rewriter.optimize(Stack(), max_compiles=0, strict=True)(X)


@pytest.mark.parametrize("limit", [-1, 1.5, None, True])
def test_a_limit_that_is_no_count(limit):
    with pytest.raises(ValueError, match="max_compiles"):
        rewriter.optimize(Stack(), max_compiles=limit)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: model(X[:1]), "axis 0 of x was 2 or more, and is less now"),
        (lambda model: model.double()(X.double()), "the dtype of "),
        (lambda model: torch.autocast("cpu")(model)(X), "a setting of torch's has changed"),
    ],
)
def test_the_report_gives_the_cause_of_a_compile(change, cause):
    model = rewriter.optimize(Block(), backend="eager")
    model(X)
    change(model)
    first, second = rewriter.report(model).compiles
    assert first.seconds > 0 and second.cause.startswith(cause)


def test_threads_that_meet_a_cold_region_compile_it_once():
    plain, spy, together = Stack(), Spy(), threading.Barrier(4)
    model = rewriter.optimize(copy.deepcopy(plain), backend=spy, strict=True)

    @torch.no_grad()
    def call(x):
        together.wait()
        return model(x)

    inputs = [X + n for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(call, inputs)), list(map(plain, inputs)))
    assert (origins(model), len(spy.graphs)) == (["compiled"], 2)


def test_a_compile_is_logged_and_shown_on_a_terminal_alone(monkeypatch, capfd):
    records, logger = [], logging.getLogger("rewriter")
    monkeypatch.setattr(logger, "handle", records.append)
    monkeypatch.setattr(logger, "isEnabledFor", lambda level: True)
    rewriter.optimize(Block(), backend="eager")(X)
    assert [record.getMessage()[:18] for record in records] == ["compiling Block", "Block: compiled in"]
    assert capfd.readouterr().err == ""
    screen, terminal = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with os.fdopen(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        rewriter.optimize(Own(), backend="eager")(X)
        assert b"rewriter: compiling Own" in os.read(screen, 4096)
    os.close(screen)


FACTOR = ContextVar("factor", default=2)


def test_a_context_variable_is_read_at_each_call():
    def function(x):
        return F.rms_norm(x, [16]) * FACTOR.get()

    def with_a_factor(factor):
        FACTOR.set(factor)
        assert_close(model(X), function(X))

    model = rewriter.optimize(Function(function), backend="eager", check=False, strict=True)
    for factor in (2, 3, 2, torch.randn(16), torch.randn(16)):
        copy_context().run(with_a_factor, factor)
    assert len(rewriter.report(model).compiles) == 3
