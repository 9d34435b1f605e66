"""A user's kernel for a built-in op: how it is called, where it applies, and what a mistake in it says."""

import functools

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, rewrite
from toys import Block

import rewriter
from rewriter import ops
from rewriter.extend import Kernel, Op, Operand, Platform, Rule, aten, call, require
from rewriter.platforms import plugins, registry
from rewriter.platforms.cpu import fusions

X = torch.linspace(-1, 1, 64).view(4, 16)
QKV = torch.linspace(-1, 1, 768).sin().view(3, 1, 2, 8, 16)
products = []


def kernels_of(sites):
    return sorted((site.op, site.kernel) for site in sites)


def in_another_order(heads_first, causal, scale, mask, value, key, query):
    return ops.attention.plain(query, key, value, mask, scale, causal, heads_first)


def some_by_name(*, key, query, value, **_):
    return F.scaled_dot_product_attention(query, key, value)


def own_names(q, k, v, attn_mask=None, scale=None, is_causal=False, layout=True):
    return F.scaled_dot_product_attention(q, k, v, attn_mask, is_causal=is_causal, scale=scale)


@functools.wraps(in_another_order)
def wrapper_of_positions(*args):
    return ops.attention.plain(*args)


def with_a_setting(key, query, value, smooth=True, **_):
    assert smooth is True
    return F.scaled_dot_product_attention(query, key, value)


def one_renamed(query, key, value, mask, is_causal, scale, heads_first):
    raise AssertionError("in order, `is_causal` would be the scale")


DECORATED = [torch.no_grad()(in_another_order), torch.no_grad()(some_by_name), torch.no_grad()(own_names)]


@pytest.mark.parametrize(
    "run", [in_another_order, some_by_name, own_names, wrapper_of_positions, ops.attention, with_a_setting, *DECORATED]
)
def test_arguments_come_by_name_or_else_in_order(run):
    report = rewrite(F.scaled_dot_product_attention, *QKV, kernels={"attention": Kernel("own", ops.attention, run)})
    assert kernels_of(report.matches) == [("attention", "own")]


@torch.library.custom_op("test_own_kernels::gated", mutates_args=())
def gated(y: torch.Tensor, x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    return x + gate * y


gated.register_fake(lambda y, x, gate: torch.empty_like(x))


def residual(x, gate, y):
    return x + gate * y


@pytest.mark.parametrize("run", [gated, lambda x, gate, y: x.add_(y.mul_(gate))])
def test_a_custom_operator_gets_names_too_and_a_writer_gets_copies(run):
    kernels, inputs = {"gated_residual": Kernel("own", ops.gated_residual, run)}, (X.clone(), X[0].clone(), X.cos())
    model = rewriter.optimize(Function(residual), backend="eager", kernels=kernels, check=False)
    torch.testing.assert_close((model(*inputs), *inputs), (residual(X, X[0], X.cos()), X, X[0], X.cos()))
    assert kernels_of(rewriter.report(model).matches) == [("gated_residual", "own")]


@pytest.mark.parametrize(("answer", "kernel"), [(False, "plain"), (True, "own"), (None, "own")])
def test_a_check_that_returns_false_declines(answer, kernel):
    own = Kernel("own", ops.attention, own_names, lambda **_: answer)
    assert rewrite(F.scaled_dot_product_attention, *QKV, kernels={"attention": own}).matches[0].kernel == kernel


def test_a_chosen_kernel_says_why_it_does_not_run_a_part_of_a_larger_op():
    kernels = {"rms_norm": Kernel("own", ops.rms_norm, ops.rms_norm.plain)}
    report = rewrite(lambda x, g: F.rms_norm(x, [16], eps=1e-5) * (1 + g) + g.cos(), X, X[0], kernels=kernels)
    (site,) = (site for site in report.matches if site.op == "rms_norm")
    assert "a part of a modulated_norm" in site.declined["own"]


def test_where_it_declines_the_platforms_kernels_have_their_turn():
    kernel = Kernel("own", ops.attention, own_names, lambda mask, **_: require(mask is not None, "it needs a mask"))
    (site,) = rewrite(F.scaled_dot_product_attention, *QKV, kernels={"attention": kernel}).matches
    assert site.declined["own"] == "it needs a mask"
    assert site.kernel == "cpp_flash" or "cpp_flash" in site.declined


def test_a_wrong_one_is_caught_and_an_approximation_is_not():
    def run(**fields):
        kernel = Kernel("own", ops.attention, lambda query, **_: query * 2, **fields)
        model = Function(F.scaled_dot_product_attention)
        return rewriter.optimize(model, backend="eager", kernels={"attention": kernel})(*QKV)

    with pytest.warns(rewriter.RewriteWarning, match="kernel own is left out"):
        torch.testing.assert_close(run(), F.scaled_dot_product_attention(*QKV))
    torch.testing.assert_close(run(approximation="twice the query"), QKV[0] * 2)


@pytest.mark.parametrize(
    ("kernel", "error", "message"),
    [
        (own_names, TypeError, r"Kernel\(name, ops.attention, function\)"),
        (Kernel("own", ops.rope, ops.rope.plain), ValueError, "is for rope, but was given for 'attention'"),
        (Kernel("plain", ops.attention, own_names), ValueError, "another name"),
        (Kernel("own", ops.attention, lambda query, key, value: query), TypeError, r"\(query, key, value, mask, "),
        (Kernel("own", ops.attention, own_names, lambda q: None), TypeError, "`check` of the kernel own"),
        (Kernel("own", ops.attention, None), TypeError, "`run` of the kernel own"),
        (Kernel("own", "attention", own_names), TypeError, "the op itself, not its name"),
        (Kernel("own", aten.tanh, own_names), TypeError, "neither an op nor one overload"),
        (Kernel("own", ops.attention, one_renamed), TypeError, "but it takes .query, key, value, mask, is_causal"),
    ],
)
def test_a_mistake_says_what_to_write(kernel, error, message):
    with pytest.raises(error, match=message):
        rewriter.optimize(Block(), kernels={"attention": kernel})


@torch.library.custom_op("test_own_kernels::matmul", mutates_args=())
def matmul(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    products.append(tuple(weight.shape))
    return F.linear(x, weight, bias)


matmul.register_fake(F.linear)


def mlp_and_linear(x, up, down):
    return F.linear(F.linear(F.gelu(F.linear(x, up), approximate="tanh"), down), down[:, :128])


def products_of(**options):
    """With weights that are large enough for the CPU's own kernels."""
    products.clear()
    report = rewrite(mlp_and_linear, torch.randn(4, 128), torch.randn(256, 128) / 9, torch.randn(128, 256), **options)
    assert report.counts == {"gelu_mlp": 1}
    return products, report


@pytest.mark.parametrize("op", [ops.linear, aten.linear.default])
def test_one_matmul_kernel_runs_every_linear(op, measured):
    measured(plain=1, cpp_gemm=0.1, onednn=1)
    ran, report = products_of(kernels={"linear": Kernel("own", op, matmul)})
    assert ran == [(256, 128), (128, 256), (128, 128)]
    assert kernels_of(report.tuned) == [("linear", "own")] * 3
    assert "chosen for linears" in report.matches[0].declined["cpp_gemm"]


@pytest.mark.parametrize(("for_mlp", "count"), [(None, 3), ("plain", 1), ("onednn", 1)])
def test_a_choice_for_the_mlp_holds_for_its_linears(for_mlp, count, monkeypatch, measured):
    measured()

    class Matmuls(Platform):
        name = device_type = "matmuls"

        def kernels(self, target):
            onednn = [kernel for kernel in registry.find_platform("cpu").kernels(target) if kernel.name == "onednn"]
            return [Kernel("own", ops.linear, matmul), *(onednn if for_mlp else ())]

    rewriter.register_platform(Matmuls())
    ran, report = products_of(platform="matmuls", kernels={"gelu_mlp": for_mlp} if for_mlp else {})
    assert (len(ran), len(report.tuned), report.matches[0].kernel) == (count, count, for_mlp or "plain")


def test_a_kernel_that_calls_its_own_op_or_one_that_calls_it_back_ends():
    kernels = {
        "linear": Kernel("via_mlp", ops.linear, lambda x, weight, bias: ops.linear(x, weight, bias) + zero(x, weight)),
        "gelu_mlp": Kernel("via_linear", ops.gelu_mlp, ops.gelu_mlp.plain),
    }

    def zero(x, weight):
        return ops.gelu_mlp(x, weight, None, None, None) * 0

    assert products_of(kernels=kernels)[1].matches[0].kernel == "via_linear"


def test_a_wrong_kernel_inside_another_op_is_the_one_that_is_named():
    kernels = {
        "linear": Kernel("wrong", ops.linear, lambda x, weight, bias: F.linear(x, weight)),
        "gelu_mlp": Kernel("right", ops.gelu_mlp, ops.gelu_mlp.plain),
    }
    model = Block()
    assert rewriter.verify(model, (X,), backend="eager", kernels=kernels).fault.name == "wrong"
    with pytest.warns(rewriter.RewriteWarning, match="kernel wrong is left out"):
        torch.testing.assert_close(model(X), rewriter.optimize(model, backend="eager", kernels=kernels)(X))


INSTALLED = Kernel("installed", ops.rope, ops.rope.plain, lambda x, **_: require(x.dim() == 2, "it takes matrices"))


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (info := tmp_path / "acme-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[rewriter.kernels]\nrope = {__name__}:INSTALLED\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(fusions, "LEAST_ELEMENTS", 0)
    plugins.installed.cache_clear()
    yield
    plugins.installed.cache_clear()


@pytest.mark.parametrize(
    ("x", "options", "kernel"),
    [(X, {}, "installed"), (X[None], {}, "cpp_norm_rope"), (X, {"disable": "installed"}, "cpp_norm_rope")],
)
def test_an_installed_kernel_comes_first_and_costs_no_fusion_where_it_declines(installed, x, options, kernel):
    report = rewrite(lambda x: ops.rope(F.rms_norm(x, [16]), x.cos(), x.sin(), True), x, **options)
    assert ("rope", kernel) in kernels_of(report.matches)


@Op
def squashed(x: torch.Tensor) -> torch.Tensor:
    return F.silu(x)


@pytest.mark.parametrize(("platform", "kernel"), [("npu", "own"), ("gpu", "plain")])
def test_a_rules_platforms_are_checked(platform, kernel, recwarn):
    class Squash(Rule):
        op, pattern = squashed, call(aten.silu.default, Operand("x"))
        kernels = {platform: [Kernel("own", squashed, squashed.plain)]}  # noqa: RUF012

        def result(self, m):
            return squashed(m.x)

    report = rewriter.find_matches(Function(F.silu), (X,), platform="ascend", rules=[Squash])
    assert kernels_of(report.matches) == [("squashed", kernel)]
    said = [str(warning.message) for warning in recwarn if warning.category is rewriter.RewriteWarning]
    assert ["'gpu'; choose from: cpu, " in message for message in said] == [True] * (platform == "gpu")


@pytest.mark.parametrize(
    ("pattern", "matched", "other"),
    [
        (1 - Operand("x") ** 2, lambda x: 1 - x.pow(2), lambda x: x.pow(2) - 1),
        (1 / (3 - Operand("x")), lambda x: 1 / (3 - x), lambda x: 1 / (3 + x)),
        (2 / (Operand("x") + 3), lambda x: 2 / (x + 3), lambda x: (x + 3) / 2),
    ],
)
def test_patterns_take_numbers_on_the_left_and_powers(pattern, matched, other):
    def curve(x: torch.Tensor) -> torch.Tensor:
        return matched(x)

    op = Op(curve)
    rule = type("Curve", (Rule,), {"op": op, "pattern": pattern, "result": lambda self, m: op(m.x)})
    assert [rewrite(function, X, rules=[rule]).counts for function in (matched, other)] == [{"curve": 1}, {}]
