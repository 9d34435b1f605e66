"""The check of a graph's first call: the caller never gets a wrong result, and only the culprit is left out."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, Spy
from torch import nn
from torch.testing import assert_close
from toys import COUNTS, Stack

import rewriter
from rewriter import RewriteError, RewriteWarning, ops
from rewriter.extend import Kernel, Op, Operand, Pass, Platform, Rule, Stage, aten, call


@Op
def skewed(x: torch.Tensor) -> torch.Tensor:
    return 1.05 * x.sin()


class Skewed(Rule):
    op, pattern = skewed, call(aten.sin.default, Operand("x"))

    def result(self, m):
        return skewed(m.x)


def doubled_norm(x, weight, eps):
    return 2 * ops.rms_norm.plain(x, weight, eps)


def sines_to_cosines(unit):
    for node in unit.graph.find_nodes(op="call_function", target=aten.sin.default):
        node.target = aten.cos.default


def wrong_backend(graph, example_inputs):
    return lambda *inputs: [x + 1 for x in graph(*inputs)]


class Odd(Platform):
    name = device_type = "odd"

    def __init__(self, kernels=(), passes=()):
        self.kernels, self.passes = lambda target: kernels, lambda: passes


@pytest.fixture
def on(monkeypatch):
    def register(**parts):
        rewriter.register_platform(Odd(**parts))
        return {"platform": "odd"}

    return register


def block(x):
    y = F.rms_norm(x, [16]).sin()
    return F.silu(y) * x


FAULTS = {
    "rule Skewed for skewed": lambda on: {"rules": [Skewed], "backend": "eager"},
    "kernel doubled": lambda on: on(kernels=[Kernel("doubled", ops.rms_norm, doubled_norm)]),
    "pass cosines": lambda on: on(passes=[Pass("cosines", Stage.NORMALIZE, sines_to_cosines)]),
    "backend wrong_backend": lambda on: {"backend": wrong_backend},
}


@pytest.mark.parametrize(
    ("culprit", "dtype", "mode"),
    [
        *((culprit, torch.float32, torch.no_grad) for culprit in FAULTS),
        ("rule Skewed for skewed", torch.bfloat16, torch.inference_mode),
    ],
)
def test_the_culprit_alone_is_left_out_and_named(on, culprit, dtype, mode):
    model, x = rewriter.optimize(Function(block), **FAULTS[culprit](on)), torch.randn(64, 16).to(dtype)
    with mode():
        with pytest.warns(RewriteWarning, match=f"the {culprit} is left out.*check of the first call"):
            assert_close(model(x), block(x))
        assert_close(model(x * 2), block(x * 2))
    report = rewriter.report(model)
    assert (report.counts, report.as_written) == ({"rms_norm": 1, "swiglu": 1}, [])
    assert [culprit in note.reason for note in report.fallbacks] == [True]


def test_strict_raises_and_the_check_can_be_turned_off(monkeypatch):
    def run(**options):
        return rewriter.optimize(Function(block), rules=[Skewed], backend="eager", **options)(x)

    x = torch.randn(4, 16)
    with pytest.raises(RewriteError, match="Skewed"):
        run(strict=True)
    assert not torch.allclose(run(check=False), block(x))
    monkeypatch.setenv("REWRITER_CHECK", "0")
    assert not torch.allclose(run(), block(x))
    with pytest.raises(RewriteError):
        run(check=True, strict=True)


@pytest.mark.filterwarnings("ignore::rewriter.RewriteWarning")
def test_two_culprits_in_a_region_with_a_break(on):
    def broken(x):
        x.mul_(1.5)
        torch._dynamo.graph_break()
        return block(x)

    kernels = on(kernels=[Kernel("doubled", ops.rms_norm, doubled_norm)])
    model, x = rewriter.optimize(Function(broken), rules=[Skewed], **kernels), torch.randn(4, 16)
    for _ in range(3):
        assert_close(model(x.clone()), broken(x.clone()))
    report = rewriter.report(model)
    assert report.counts == {"rms_norm": 1, "swiglu": 1}
    assert {note.kind for note in report.fallbacks} == {"graph break", "rule", "kernel"}


def test_an_approximation_that_was_named_is_allowed_for_and_hides_nothing(on):
    options = on(kernels=[Kernel("doubled", ops.rms_norm, doubled_norm, approximation="twice the norm")])
    options["kernels"], x = {"rms_norm": "doubled"}, torch.randn(4, 16)
    approximate = rewriter.optimize(Function(block), strict=True, **options)(x)
    assert not torch.allclose(approximate, block(x))
    for fault in ({"rules": [Skewed]}, {"backend": wrong_backend}):
        with pytest.warns(RewriteWarning, match="Skewed|wrong_backend"):
            assert_close(rewriter.optimize(Function(block), **fault, **options)(x), approximate)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(16)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, view):
        self.calls += 1
        x.add_(F.dropout(block(self.norm(view)), 0.5) + torch.randn_like(x))
        return x[1:], torch.rand(3)


@pytest.mark.parametrize("rules", [[], [Skewed]], ids=["sound", "faulty"])
@pytest.mark.filterwarnings("ignore::rewriter.RewriteWarning")
def test_writes_and_random_numbers_happen_once(rules):
    def run(model):
        torch.manual_seed(1)
        x = torch.randn(8, 16)
        tail, drawn = model(x, x[:])
        assert tail.data_ptr() == x[1:].data_ptr()
        return x, drawn, model.state_dict(), torch.rand(3)

    model = rewriter.optimize(Stateful(), backend="eager", rules=rules)
    assert_close(run(model), run(Stateful()))
    assert len(rewriter.report(model).fallbacks) == len(rules)


noted = []


@torch.library.custom_op("test_check::note", mutates_args=())
def note(x: torch.Tensor) -> torch.Tensor:
    noted.append(x.dtype)
    return x.clone()


note.register_fake(torch.empty_like)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_costs_one_more_call_for_each_compile_and_no_wider_one(dtype, monkeypatch):
    monkeypatch.setattr("rewriter.numerics.reference.higher_precision", lambda *args: sys.exit("a wider run"))
    model = nn.Sequential(*(nn.Sequential(Function(lambda x: note(block(x)))) for _ in range(3)))
    rewriter.optimize(model, backend="eager", strict=True)
    noted.clear()
    for tokens in (64, 32):
        model(torch.randn(tokens, 16).to(dtype))
    assert len(noted) == 2 * 3 + 1


@pytest.mark.parametrize("wider_run", ["works", "fails"])
def test_a_small_fault_is_caught_beside_an_additive_mask(on, monkeypatch, wider_run):
    def function(x, mask):
        return F.rms_norm(F.scaled_dot_product_attention(*[F.silu(x)] * 3, attn_mask=mask), [64])

    def out_of_memory(results):
        raise torch.OutOfMemoryError("full")

    if wider_run == "fails":
        monkeypatch.setattr("rewriter.numerics.reference.higher_precision", out_of_memory)
    options = on(kernels=[Kernel("off", ops.rms_norm, lambda *args: 1.03 * ops.rms_norm.plain(*args))])
    inputs = torch.randn(1, 2, 32, 64).bfloat16(), torch.randn(1, 1, 32, 32).bfloat16()
    judgement = "where the original has" if wider_run == "works" else "higher precision failed"
    with pytest.warns(RewriteWarning, match=f"kernel off is left out.*{judgement}"):
        assert_close(rewriter.optimize(Function(function), **options)(*inputs), function(*inputs))


def test_a_graph_that_failed_never_runs_again_even_if_the_search_raises(on, monkeypatch):
    def out_of_memory(*args):
        raise torch.OutOfMemoryError("during the search")

    monkeypatch.setattr("rewriter.numerics.bisection.Bisection.first_at_fault", out_of_memory)
    options, x = on(kernels=[Kernel("doubled", ops.rms_norm, doubled_norm)]), torch.randn(4, 16)
    for _ in range(2):  # the second would find it in the cache
        model = rewriter.optimize(Function(block), **options)
        with pytest.warns(RewriteWarning, match="could not be shown to be right.*during the search"):
            assert_close([model(x), model(x)], [block(x)] * 2)
        assert [made.origin for made in rewriter.report(model).compiles] == ["compiled"]


def test_a_result_that_is_better_than_the_originals_passes():
    def overflowing(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    model, x = rewriter.optimize(Function(overflowing), backend="eager", strict=True), torch.randn(4, 16).half() * 1e3
    assert model(x).any() and not overflowing(x).any()


def test_a_collective_runs_once_and_is_reported(tmp_path):
    from torch.distributed import _functional_collectives as collectives

    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        world = torch.distributed.group.WORLD
        function = Function(lambda x: note(collectives.all_reduce(block(x), "sum", world) * 2))
        model, x = rewriter.optimize(function, backend="eager", strict=True), torch.randn(4, 16)
        noted.clear()
        assert_close(model(x), block(x) * 2)
    finally:
        torch.distributed.destroy_process_group()
    (unchecked,) = rewriter.report(model).unchecked
    assert (len(noted), "collective" in unchecked.reason) == (1, True)
    assert "Not checked" in repr(rewriter.report(model))


def test_a_kernel_that_fails_to_run_costs_its_own_sites(on):
    @torch.library.custom_op("test_check::refuse", mutates_args=())
    def refuse(x: torch.Tensor) -> torch.Tensor:
        raise OSError("no such instruction")

    refuse.register_fake(torch.empty_like)
    reference, x, spy = Stack(), torch.randn(2, 16), Spy()
    options = on(kernels=[Kernel("refusing", ops.rms_norm, lambda x, *args: refuse(x))])
    model = rewriter.optimize(copy.deepcopy(reference), backend=spy, check=False, **options)
    with pytest.warns(RewriteWarning, match="kernel refusing is left out.*no such instruction"):
        assert_close(model(x), reference(x))
    assert (rewriter.report(model).counts, len(spy.graphs)) == (COUNTS, 4)


def test_verify_blames_a_pass_and_fails_its_graph(on):
    options = on(passes=[Pass("cosines", Stage.NORMALIZE, sines_to_cosines)])
    result = rewriter.verify(Function(block), (torch.randn(4, 16),), **options)
    assert (result.ok, [graph.ok for graph in result.graphs]) == (False, [False])
    assert (result.fault.blame, result.fault.name) == ("pass", "cosines")
    assert "eager" not in str(result.fault)


def test_the_doctor_does_not_pass_a_kernel_that_it_has_no_sample_for(on, monkeypatch):
    from rewriter.cli.doctor import examine

    on(kernels=[Kernel("unseen", skewed, torch.sin)])
    monkeypatch.setattr(Odd, "device", lambda self: torch.device("cpu"))
    diagnosis = examine("odd", check=True)
    assert (diagnosis.ok, [check.verdict for check in diagnosis.checks["odd on cpu"]]) == (False, ["UNTESTED"])


def test_a_misspelt_variable_raises():
    class Misspelt(Skewed):
        pattern = Skewed.pattern | call(aten.tan.default, Operand("other"))

        def check(self, m):
            assert m.other is None and "ex" not in m
            return m.ex

    with pytest.raises(RewriteError, match="no variable 'ex'; it has: other, x"):
        rewriter.optimize(Function(block), rules=[Misspelt], strict=True)(torch.randn(4, 16))


@pytest.mark.parametrize("fill", [-torch.inf, -1e9])
def test_a_fill_hides_no_error(fill):
    model = rewriter.optimize(Function(lambda x: x.sin().masked_fill(keep, fill)), rules=[Skewed], backend="eager")
    x, keep = torch.randn(8, 16), torch.eye(8, 16).bool()
    with pytest.warns(RewriteWarning, match="Skewed"):
        assert_close(model(x), x.sin().masked_fill(keep, fill))


def test_an_infinity_that_is_lost_is_an_error():
    def finite_backend(graph, example_inputs):
        return lambda *inputs: [x.nan_to_num(neginf=0) for x in graph(*inputs)]

    with pytest.raises(RewriteError, match="finite_backend"):
        rewriter.optimize(Function(lambda x: x.relu().log()), backend=finite_backend, strict=True)(torch.randn(4, 16))


def test_a_custom_operator_that_draws_without_saying_so():
    @torch.library.custom_op("test_check::noisy", mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        return x + torch.randn_like(x)

    def run(function):
        torch.manual_seed(1)
        return function(x), torch.rand(2)

    noisy.register_fake(torch.empty_like)
    function, x = Function(lambda x: noisy(block(x))), torch.randn(8, 16)
    with pytest.warns(RewriteWarning, match="Skewed"):
        assert_close(run(rewriter.optimize(copy.copy(function), rules=[Skewed], backend="eager")), run(function))


def test_a_near_tie_that_falls_the_other_way_is_no_fault():
    def tipping(graph, example_inputs):
        return lambda *inputs: [x.index_add(0, torch.tensor([3]), torch.tensor([1])) for x in graph(*inputs)]

    model = rewriter.optimize(Function(lambda x: block(x).argmax(-1)), backend=tipping, strict=True)
    assert (model(x := torch.randn(64, 16)) != block(x).argmax(-1)).sum() == 1
