"""`precision=` and `max_error=`, on the CPU."""

import copy
import gc
import io
import json
import weakref
from collections import deque
from dataclasses import dataclass

import pytest
import qwen
import torch
import torch.nn.functional as F
from helpers import Spy, error
from stand_in_clock import clock, spend
from torch import nn
from toys import COUNTS, Block, Stack
from typer.testing import CliRunner

import rewriter
from rewriter.cli import app
from rewriter.extend import Kernel
from rewriter.lossy import budget, controller
from rewriter.ops.quantized import quantized_linear

X = torch.randn(2, 24, 64, generator=torch.Generator().manual_seed(1))


def optimized(original, **options):
    return rewriter.optimize(copy.deepcopy(original), **{"backend": "eager", "precision": "int8", **options})


def dtypes(model):
    return {x["module"]: x["dtype"] for x in rewriter.report(model).precision}


def kept(model):
    return {x.module: x.reason for x in rewriter.report(model).precision if not x.is_eight_bit}


@pytest.mark.parametrize(("precision", "most"), [("int8", 0.01), ("fp8", 0.04)])
def test_the_linears_in_blocks_run_in_eight_bits(precision, most):
    original, x = Stack(width=50), torch.randn(30, 50)
    model = optimized(original, precision=precision, strict=True)
    assert most / 10 < error(first := model(x), original(x)) < most
    assert torch.equal(model(x), first)
    assert dtypes(model) == {f"blocks.{block}.mlp.{layer}": precision for block in range(3) for layer in (0, 2)}
    assert rewriter.report(model).counts == COUNTS and rewriter.report(model).precision[1].rotated
    assert model.state_dict().keys() == original.state_dict().keys()
    assert torch.equal(rewriter.restore(model)(x), original(x))
    assert not any("forward" in vars(module) for module in model.modules())


def test_qwen_image_shares_each_quantization_and_joins_the_norms():
    original, inputs, spy = qwen.tiny(dtype=torch.bfloat16), qwen.inputs(dtype=torch.bfloat16, valid=[3, 9]), Spy()
    model = optimized(original, backend=spy, strict=True)
    assert error(model(**inputs)[0], original(**inputs)[0]) < 0.02
    calls = [node.args for node in spy.nodes if "eight_bit" in str(node.target)]
    found = sorted((len(args[4]), bool(args[1]), any(args[6])) for args in calls)  # linears, norm, GELU
    assert found == sorted([(1, False, False)] * 6 + [(1, True, True), (3, True, False)] * 2)
    assert {name.split(".", 2)[2] for name in kept(model)} == {"img_mod.1", "txt_mod.1"}
    assert all("rows" in reason for reason in kept(model).values())


class Tangled(nn.Module):
    """A low-rank branch, a transposed weight, a router, and an input that is written to between two linears."""

    def __init__(self, width):
        super().__init__()
        self.base, self.second, self.router = nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, 4)
        self.down, self.up = nn.Linear(width, 32, bias=False), nn.Linear(32, width, bias=False)
        self.columns = nn.Parameter(torch.randn(width, width) / 8)

    def forward(self, x):
        x = x * 1.5
        y = self.base(x) + self.up(self.down(x)) * 0.5
        x.relu_()
        return self.second(x) + y @ self.columns + self.router(x).mean() + F.linear(x, self.base.weight * 2)


def test_what_stays_and_what_does_not():
    original = Stack(2, Tangled, 64)
    model = optimized(original, strict=True)
    assert error(model(X), original(X)) < 0.03
    reasons = {name.split(".")[2]: reason for name, reason in kept(model).items()}
    assert reasons.keys() == {"down", "up", "router"} and "LoRA" in reasons["up"] and "width" in reasons["router"]
    assert dtypes(model)["blocks.1.columns"] == "int8"


class Lopsided(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer, self.gain = nn.Linear(width, width, bias=False), nn.Buffer(torch.ones(width))

    def forward(self, x):
        return self.layer(x.sin() * self.gain) * 3


def test_a_linear_that_the_rotation_harms_goes_without_it_or_stays():
    original = Stack(3, Lopsided, 64)
    original.blocks[1].gain[3], original.blocks[1].layer.weight[:, 3] = 1e4, 0  # a huge channel meets tiny weights
    original.blocks[2].gain[1:], original.blocks[2].layer.weight[:, 0] = 0, 1  # one channel alone counts
    original.blocks[2].layer.weight.mul_(8).clamp_(-1, 1)
    model = optimized(original)
    assert error(model(X), original(X)) < 0.04
    found = [(x.dtype, x.rotated) for x in rewriter.report(model).precision]
    assert found[1:] == [("float32", False), ("int8", False)]


def uneven():
    """Block 2's first linear loses far more than the others."""
    model = Stack(5, width=64)
    model.blocks[2].norm.weight[3], model.blocks[2].mlp[0].weight[:, 3] = 150, 0
    return model


def test_the_budget_keeps_the_worst_and_costs_no_compile():
    original, spy, passes = uneven(), Spy(), []
    free = error(optimized(original)(X), original(X))
    model = optimized(original, max_error=free * 0.6, backend=spy, strict=True)
    model.head.register_forward_hook(lambda *_: passes.append(1))
    assert 0 < error(model(X), original(X)) <= 0.6 * free * budget.MARGIN
    assert "max_error" in kept(model)["blocks.2.mlp.0"] and len(kept(model)) < 5
    assert len(spy.graphs) == 2  # the blocks' and the final norm's
    assert len(passes) - 1 == rewriter.report(model).budget[0].extra_passes <= budget.MOST_PASSES + 1


def test_the_first_real_call_decides_for_good():
    original, passes = Stack(3, Lopsided, 64), []
    original.blocks[0].gain[3], original.blocks[0].layer.weight[:, 3] = 40, 0
    model, quiet = optimized(original, max_error=0.03), X * (torch.arange(64) != 3)
    assert error(first := model(quiet), original(quiet)) < 0.03 and not kept(model)
    model.head.register_forward_hook(lambda *_: passes.append(1))
    for _ in range(12):
        model(X.repeat(5, 1, 1))
    assert torch.equal(model(quiet), first) and len(passes) == 13


def test_new_weights_run_losslessly_until_the_old_ones_are_back():
    original, model = uneven(), optimized(first := Stack(5, width=64), max_error=0.012)
    expected = model(X)
    for ours, theirs in zip(model.parameters(), original.parameters(), strict=True):
        ours.data.copy_(theirs)
    with pytest.warns(rewriter.RewriteWarning, match="not calibrated"):
        assert error(model(X), original(X)) < 1e-5 and len(kept(model)) == 10
    assert [note.kind for note in rewriter.report(model).fallbacks] == ["not calibrated"]
    model.load_state_dict(first.state_dict())
    assert torch.equal(model(X), expected) and not kept(model) and not rewriter.report(model).fallbacks


def test_adapters_are_not_calibrated_until_the_model_is_optimized_again():
    peft = pytest.importorskip("peft")
    (model := optimized(original := Stack(5, width=64), max_error=0.012))(X)
    for each in (original, model):
        torch.manual_seed(1)
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["mlp.0"], init_lora_weights=False), each)
    with pytest.warns(rewriter.RewriteWarning, match="not calibrated"):
        assert error(model(X), original(X)) < 1e-5
    rewriter.optimize(model, backend="eager", precision="int8", max_error=0.012)
    assert 1e-4 < error(model(X), original(X)) < 0.012
    assert len(dtypes(model)) == 20 and all(("lora_" in name) == (name in kept(model)) for name in dtypes(model))
    (layer := model.blocks[2].mlp[0]).lora_B.default.weight.data.neg_()  # as a hot swap writes
    with pytest.warns(rewriter.RewriteWarning, match="not calibrated"):
        model(X)
    layer.lora_B.default.weight.data.neg_()
    assert error(model(X), original(X)) > 1e-4 and not rewriter.report(model).fallbacks
    layer.enable_adapters(False)
    model(X)
    assert not any(x.is_eight_bit for x in rewriter.report(model).precision)


def test_calls_with_nothing_to_show_leave_the_choice_to_later_ones():
    straight, warmed = (optimized(original, max_error=0.012) for original in [uneven()] * 2)
    warmed(X * 0)
    for _ in range(3):
        warmed(X[:, :1])
    assert torch.equal(warmed(X), straight(X))
    (found,) = rewriter.report(warmed).budget
    assert found.checks == 2 and found.error > 1e-3


def test_ranks_make_equally_many_passes_whatever_their_inputs(monkeypatch):
    monkeypatch.setattr(controller, "has_ranks", lambda: True)
    real, warmed = (optimized(Stack(width=64), max_error=0.05) for _ in range(2))
    with pytest.warns(rewriter.RewriteWarning, match="warm-up on constants"):
        real(X), real(X), warmed(X * 0), warmed(X)
    assert {rewriter.report(x).budget[0].extra_passes for x in (real, warmed)} == {budget.MOST_PASSES + 1}


def test_a_forward_that_is_replaced_before_the_first_call_is_said():
    model = optimized(Stack(width=64), max_error=0.05)
    model.forward = lambda x: Stack.forward(model, x)
    with pytest.warns(rewriter.RewriteWarning, match="add-on has replaced"):
        model(X)
    assert {note.kind for note in rewriter.report(model).fallbacks} == {"not calibrated"}


def test_weights_that_are_cast_around_each_call_are_not_new_each_time():
    from diffusers.hooks import apply_layerwise_casting

    apply_layerwise_casting(model := Stack(2, Lopsided, 64), torch.float8_e4m3fn, torch.float32)
    expected = model(X)
    with pytest.warns(rewriter.RewriteWarning, match="graph"):
        rewriter.optimize(model, backend="eager", precision="int8", max_error=0.05)
        assert all(1e-4 < error(model(X), expected) < 0.05 for _ in range(4))
    assert rewriter.report(model).budget[0].checks == 1


def test_a_budget_that_nothing_fits_is_said():
    original = Stack(width=64)
    with pytest.warns(rewriter.RewriteWarning, match="no choice of linears fits"):
        result = (model := optimized(original, max_error=1e-6))(X)
    assert error(result, original(X)) < 1e-5 and len(kept(model)) == 6
    assert [note.kind for note in rewriter.report(model).fallbacks] == ["precision"]


@dataclass
class Result:
    sample: torch.Tensor


class Counter:
    def __init__(self):
        self.state, self.total, self.generator = deque([0]), torch.zeros(()), torch.Generator()


class Restless(Stack):
    def __init__(self):
        super().__init__(width=64)
        self.helper = Counter()

    def forward(self, x, log):
        self.helper.state.append(torch.rand((), generator=self.helper.generator))
        self.helper.total.add_(self.helper.state[-1] * len(self.helper.state))
        log.append(1)
        return Result(super().forward(x.mul_(0.5) + torch.randn_like(x)) * self.helper.total)


def test_the_extra_passes_leave_no_trace():
    seen = []
    for model in (original := Restless(), optimized(original, max_error=0.02)):
        torch.manual_seed(3)
        x, log = X.clone(), []
        results = [model(x, log).sample for _ in range(3)]
        seen.append((results[-1], x, log, torch.rand(1)))
    assert 0 < error(seen[1][0], seen[0][0]) < 0.02 and not kept(model)
    torch.testing.assert_close(seen[1][1:], seen[0][1:], rtol=0, atol=0)


def times(name, factor=1):
    def run(*args):
        return spend(quantized_linear.plain(*args), name) * factor

    return Kernel(name, quantized_linear, run)


WIDE = torch.randn(512, 256, generator=torch.Generator().manual_seed(1))


def test_a_wrong_kernel_is_left_out(on):
    on(times("wrong", 1.05), wrong=0)
    model = optimized(original := Stack(width=64), platform="timed")
    with pytest.warns(rewriter.RewriteWarning, match="the kernel wrong is left out"):
        assert error(model(X), original(X)) < 0.01
    assert {(x.kernel, *x.declined) for x in rewriter.report(model).precision} == {("plain", "wrong")}


def test_the_tuner_chooses_among_the_right_kernels(on):
    on(times("slow"), times("wrong", 1.5), times("quick"), slow=0.5, wrong=-0.015, quick=-0.01)
    model = optimized(original := Stack(2, width=256), platform="timed", strict=True, check=False)
    assert error(model(WIDE), original(WIDE)) < 0.01
    for linear in rewriter.report(model).precision:
        assert linear.kernel == "quick" and "times the time of quick" in linear.declined["slow"]
    clock.calls.clear()
    model(WIDE)
    assert [name for name, *_ in clock.calls] == ["quick"] * 4


@pytest.mark.parametrize(
    ("options", "kernel"), [({"disable": ["first"]}, "second"), ({"kernels": {"quantized_linear": "plain"}}, "plain")]
)
def test_the_kernels_can_be_disabled_and_chosen(on, options, kernel):
    on(times("first"), times("second"), first=0, second=0)
    (model := optimized(Stack(width=64), platform="timed", **options))(X)
    assert {x.kernel for x in rewriter.report(model).precision} == {kernel}


def test_a_named_kernel_that_is_missing_is_said():
    with pytest.warns(rewriter.RewriteWarning, match="cpp_int8 was asked for"):
        optimized(Stack(width=64), kernels={"quantized_linear": "cpp_int8"}, disable=["cpp_int8"])(X)


@pytest.mark.parametrize("block", [Block, Tangled])
def test_a_dropped_model_frees_its_weights(block):
    (model := optimized(Stack(2, block, 64), max_error=0.05))(X)
    weights = list(map(weakref.ref, model.blocks.parameters()))
    del model
    gc.collect(), gc.collect()
    assert not any(weight() is not None for weight in weights)


def test_verify_and_profile_take_bare_linears():
    model, options = Stack(2, Lopsided, 64), {"backend": "eager", "precision": "int8", "strict": True}
    assert 1e-4 < rewriter.verify(model, (X,), **options).precision_error < 0.03
    assert "int8" in {row.op: row.kernels for row in rewriter.profile(model, (X,), rounds=1, **options).ops}["linear"]


def test_a_slower_precision_holds_with_a_warning(on):
    on(times("slow"), slow=0.5)
    with pytest.warns(rewriter.RewriteWarning, match="they still run in int8"):
        (model := optimized(Stack(2, width=256), platform="timed", strict=True))(WIDE)
    assert not kept(model)


def test_the_budget_needs_only_knobs():
    class Harms(budget.Knobs):
        forget_changed = forget = state = adopt = None

        def known(self):
            return {name: budget.Knob(name, 1, harm) for name, harm in {"a": 0.01, "b": 0.2, "c": 0.02}.items()}

    def error_with(settings):
        (setting,) = settings
        setting.met |= knobs.known().keys()
        return sum(knob.harm**2 for name, knob in knobs.known().items() if setting.is_on(name)) ** 0.5

    knobs = Harms(True)
    assert budget.fit([knobs], 0.04, error_with) == (pytest.approx(0.0224, 0.01), 3, 2)
    assert (knobs.confirmed, list(knobs.off)) == ({"a", "c"}, ["b"])


def test_the_choice_is_cached_saved_and_copied(monkeypatch, tmp_path):
    result = (model := optimized(original := uneven(), max_error=0.012))(X)
    again = [optimized(original, max_error=0.012), copy.deepcopy(model)]
    torch.save(model, file := io.BytesIO())
    again.append(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    rewriter.save(model, tmp_path / "saved")
    again.append(rewriter.load(copy.deepcopy(original), tmp_path / "saved"))
    assert dtypes(again[-1]) == dtypes(model)
    for other in again:
        passes = []
        other.head.register_forward_hook(lambda *_, passes=passes: passes.append(1))
        assert torch.equal(other(X), result) and kept(other) == kept(model) != {}
        assert len(passes) == (3 if other is again[0] else 1)  # only the cache's choice is checked
        monkeypatch.setenv("REWRITER_CACHE_GRAPHS", "0")


def test_under_inductor_and_autocast_at_new_sizes():
    model = optimized(original := Block(64), backend="auto", max_error=0.03, strict=True)
    with torch.autocast("cpu"):
        for x in (X, X[:, :5].clone(), X.repeat(2, 3, 1)):
            assert error(model(x), original(x)) < 0.03
    assert not kept(model) and len(rewriter.report(model).compiles) == 1


def test_the_commands_follow(tmp_path):
    (file := tmp_path / "model.py").write_text(
        "import torch, toys\nmodel, example_inputs = toys.Stack(2, width=64), (torch.randn(40, 64),)"
    )

    def run(command, *more):
        done = CliRunner().invoke(app, [command, str(file), "--backend", "eager", "--precision", "int8", *more])
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout) if "--json" in more else done.stdout

    assert [(x["dtype"], x["error"]) for x in run("show-matches", "--json")["precision"]] == [("int8", None)] * 4
    verified = run("verify", "--json", "--max-error", "0.02")
    assert verified["error"] < 1e-5 < verified["precision_error"] < 0.02 and len(verified["precision"]) == 4
    profiled = {x["op"]: x["kernels"] for x in run("profile", "--json", "--rounds", "1")["ops"]}
    assert "int8" in profiled["gelu_mlp"]
    run("export", "-o", str(tmp_path / "graph.py"), "--stage", "lowered")
    assert "eight_bit_linears" in (tmp_path / "graph.py").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, "int8"),
        ({"precision": None, "max_error": 0.1}, "go with a precision"),
        *(({"max_error": x}, "above 0") for x in (0, -1, float("nan"), "0.1", True)),
        ({"originals": "disk"}, "host"),
        ({"backend": "inductor_cudagraphs"}, "replays"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        optimized(Stack(), **options)
