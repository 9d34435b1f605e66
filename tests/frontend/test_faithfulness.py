"""What a rewrite must keep, with the check off: writes, identity, dtypes, guards, gradients and the user's choices."""

import copy
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, Spy, assert_matches, assert_refuses, assert_within_policy, error, rewrite
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from toys import COUNTS, Stack

import rewriter
from rewriter import RewriteWarning


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setenv("REWRITER_CHECK", "0")


def norm(x):
    return F.rms_norm(x, x.shape[-1:])


# Writes and aliases.


def clone_then_two_writes(x):
    y = x.clone()
    y[:, 0] = 0
    y *= 2
    return y


def write_through_a_view_of_a_site(x):
    y = norm(x)
    normed = F.layer_norm(y, (8,))
    y.mT.clamp_(max=0)
    return normed * (1 + x[0]) + x[1], y


def statistics_that_a_batch_norm_updates(x):
    mean, variance = x[0] * 0, x[0].abs()
    normed = F.layer_norm(mean, (8,))
    F.batch_norm(x, mean, variance, training=True)
    return normed * (1 + x[0]) + x[1]


def strided_past_its_view(x):
    return (x + 1)[0].mul_(2).as_strided((2, 8), (8, 1))


@pytest.mark.parametrize(
    "function",
    [
        clone_then_two_writes,
        write_through_a_view_of_a_site,
        statistics_that_a_batch_norm_updates,
        strided_past_its_view,
    ],
)
def test_writes_are_kept(function):
    assert rewrite(function, torch.randn(4, 8)).fallbacks == []


def test_an_argument_that_is_a_view_stays_the_same_object():
    def function(x, others):
        return norm(x) * (2 if x is others[0] else 3), x

    x = torch.randn(2, 4, 8)[0]
    scaled, same = rewriter.optimize(Function(function), backend="eager", strict=True)(x, [x])
    assert same is x
    assert_close(scaled, norm(x) * 2)


def test_what_an_argument_is_a_view_of_costs_no_compile():
    model = rewriter.optimize(Function(norm), backend=(spy := Spy()))
    for x in (torch.randn(2, 3, 8).view(6, 8), torch.randn(6, 8), torch.randn(1, 48).view(6, 8)):
        assert_close(model(x), norm(x))
    assert len(spy.graphs) == 1


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("order", [1, -1])
def test_an_argument_that_is_a_view_of_another(order, backend):
    def function(a, b):
        return norm(a.sin()[..., ::2]).flatten(), norm(b[..., ::2]).flatten()

    model = rewriter.optimize(Function(function), backend=backend, strict=True)
    for x in (torch.randn(2, 4, 8), torch.randn(3, 5, 8)):
        arguments = [x, x[:1].expand_as(x)][::order]
        assert_close(model(*arguments), function(*arguments))


def test_inputs_that_come_to_share_memory():
    def function(x, y):
        x.add_(1)
        return norm(y)

    model, x = rewriter.optimize(Function(function), backend="aot_eager"), torch.randn(4, 8)
    model(x.clone(), x.clone())
    with pytest.warns(RewriteWarning, match="shares memory"):
        assert_close(model(ours := x.clone(), ours[:]), function(x, x[:]))


# Arithmetic stays in its dtype.


def attention(scores):
    return lambda q, k, v, *rest: scores(q.float() @ k.float().mT, *rest).softmax(-1).to(v.dtype) @ v


KEEP = torch.arange(12) < 9
SLOPE = (50.0 * torch.arange(12)).bfloat16()
SCORES = {
    "two biases": (lambda s, a, b: s + a + b, [SLOPE, (-SLOPE + torch.linspace(0, 3, 144).view(12, 12)).bfloat16()]),
    "a scaled bias": (lambda s, a: (s + a) * 0.3, [300 + torch.linspace(0, 8, 12).bfloat16()]),
    "two bools": (lambda s, a, b: s + a + b, [KEEP, KEEP.flip(0)]),
    "an integer": (lambda s, a, b: s + a + b, [KEEP.to(torch.int8) * 100] * 2),
}


@pytest.mark.parametrize("name", SCORES)
def test_biases_are_combined_as_precisely_as_the_scores(name):
    scores, biases = SCORES[name]
    assert_matches("attention", attention(scores), *torch.randn(3, 1, 2, 12, 16).bfloat16(), *biases)


def test_a_fill_that_the_biass_dtype_cannot_hold():
    def function(q, k, v, bias, keep):
        return (q @ k.mT + bias).float().masked_fill(~keep, -1e9).softmax(-1).to(v.dtype) @ v

    assert_matches("attention", function, *torch.randn(4, 12, 12).half(), KEEP[None])


@pytest.mark.parametrize("junk", [math.nan, math.inf, 1e38])
@pytest.mark.parametrize("keep", [KEEP[None], torch.ones(12, 12).tril().bool() & KEEP], ids=["padding", "causal"])
def test_a_fill_removes_whatever_the_masked_keys_hold(keep, junk):
    q, k, v = torch.randn(3, 1, 2, 12, 16)
    k[..., 9:, :] = junk
    assert_matches("attention", attention(lambda s, keep: s.masked_fill(~keep, -math.inf)), q, k, v, keep)


def test_a_nan_key_spoils_the_queries_that_keep_it_and_no_others():
    function, (q, k, v) = attention(lambda s, drop: s.masked_fill(drop, -math.inf)), torch.randn(3, 1, 2, 12, 16)
    k[0, 1, 7, 3] = math.nan
    arguments = q, k, v, torch.ones(12, 12).triu(1).bool()
    model = rewriter.optimize(Function(function), backend="eager")
    assert_close(model(*arguments), function(*arguments), equal_nan=True)
    assert rewriter.report(model).counts == {"attention": 1}


def test_autocast_would_round_a_bias_in_sdpa():
    with torch.autocast("cpu", torch.bfloat16):
        function = attention(lambda s, bias: s + bias)
        assert_refuses("attention", "autocast", function, *torch.randn(3, 2, 12, 16).bfloat16(), SLOPE.float() + 0.5)


def recurrence(q, k, v, g):
    state, outputs = q.new_zeros(4, 4), []
    for t in range(len(q)):
        state = g[t].float().exp()[:, None] * state + k[t][:, None] * v[t]
        outputs.append((q[t][:, None] * state).sum(0))
    return torch.stack(outputs)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_decay_and_the_state_stay_in_fp32(autocast):
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        arguments = *torch.randn(3, 8, 4), (-0.01 * torch.rand(8, 4)).bfloat16()
        options = {"kernels": {"gated_linear_attention": "plain"}}
        assert_matches("gated_linear_attention", recurrence, *arguments, **options)


def test_a_gate_stays_in_the_dtype_that_the_model_gave_it():
    def function(gate, up):
        return (F.silu(gate.float()) * up).bfloat16()

    arguments = torch.randn(2, 64, 64).bfloat16()
    assert torch.equal(rewriter.optimize(Function(function), backend="eager")(*arguments), function(*arguments))


# Curves.


def gelu(x):
    return F.gelu(x, approximate="tanh")


@pytest.mark.parametrize(
    "curve",
    [
        lambda x: 2e4 * torch.tanh(gelu(x) / 2e4),
        lambda x: 1e30 * torch.tanh(gelu(x) / 1e30),
        lambda x: gelu(x) * torch.sigmoid(1000 - x),
        lambda x: gelu(x) * (1 - torch.exp(-((x - 777.7) ** 2))),
        lambda x: gelu(x) + torch.exp(-1e8 * (x * x - 10.02 * x + 25.1001)),
        lambda x: gelu(x) + 1e-6,
        lambda x: gelu((x + 12582912.0) - 12582912.0) + 0 * x,
        lambda x: gelu(x) * ((x + 50) ** 2) ** 0.5 / (x + 50),
    ],
)
def test_curves_that_are_gelu_only_near_zero(curve):
    def mlp(x, w):
        return F.linear(curve(F.linear(x, w)), w)

    assert "gelu_mlp" not in rewrite(mlp, *torch.randn(2, 8, 8)).counts


@pytest.mark.parametrize("step", [lambda x: x * x, lambda x: torch.cat([x[:, 4:], x[:, :4]], -1)])
def test_deep_chains_that_share_their_steps_are_searched_at_once(step):
    def function(x, w):
        y = x
        for _ in range(15):
            y = step(y)
        return x * w + y * w.T

    with pytest.MonkeyPatch.context() as patch:
        from rewriter.passes.patterns import activations, channels

        steps = []
        for module in (activations, channels):
            patch.setattr(module, "inputs_of", lambda term, inputs=module.inputs_of: steps.append(1) or inputs(term))
        rewrite(function, *torch.rand(2, 8, 8))
    assert len(steps) < 2**15


# Guards against overflow.


@pytest.mark.parametrize("guard", [lambda y: y.nan_to_num(posinf=6e4), lambda y: torch.where(y.isinf(), 1, y)])
def test_a_guard_sees_float16_overflow_under_inductor(guard):
    def function(gate, up):
        return guard(F.silu(gate) * up) / 8

    arguments = (torch.rand(2, 8, 32) * 600).half()
    assert error(rewriter.optimize(Function(function), strict=True)(*arguments), function(*arguments)) < 1e-3


@pytest.mark.parametrize("guard", [torch.nan_to_num, torch.isinf, lambda y: y.float().clamp(-65504, 65504)])
def test_a_guard_sees_the_overflow_of_a_step_inside_a_site(guard):
    def function(x, gate, y):
        return guard(x + gate * y)

    arguments = [torch.full((2, 8), value, dtype=torch.float16) for value in (-6e4, 300, 300)]
    model = rewriter.optimize(Function(function), backend="eager")
    assert torch.equal(model(*arguments), function(*arguments))
    assert ["guards the result" in site.declined["any"] for site in rewriter.report(model).matches] == [True]


def test_a_guard_sees_the_nan_of_a_row_without_keys():
    def function(*args):
        return attention(lambda s, keep: s.masked_fill(~keep, -math.inf))(*args).nan_to_num(1.0)

    assert_matches("attention", function, *torch.randn(3, 12, 16), KEEP[:, None] & KEEP)


# Tensor subclasses.


class Packed(nn.Parameter):
    """Its override changes the maths, so that running it twice shows."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        return result * 2 if func is torch.Tensor.sin else result


@pytest.mark.parametrize("function", [lambda x, w: norm(x) * w.sin(), lambda x, w: x * w.sin()], ids=["match", "none"])
@pytest.mark.skipif(torch.__version__ < "2.8", reason="this Dynamo cannot trace the override")
def test_a_subclasss_override_runs_once(function):
    model = nn.Sequential(*(nn.Sequential(Function(torch.cos)) for _ in range(2)), Function(None))
    weight, x = Packed(torch.randn(8), requires_grad=False), torch.randn(4, 8)
    model[2].function = lambda x: function(x, weight)
    expected = model(x)
    assert_close(rewriter.optimize(model, backend="eager", strict=True)(x), expected)


def test_gguf_weights_inside_and_outside_the_blocks():
    gguf = pytest.importorskip("gguf")
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    def packed_linear():
        linear, steps = GGUFLinear(32, 32, False, compute_dtype=torch.float32), torch.full((32, 1), 0.01).half()
        blocks = torch.cat([steps.view(torch.uint8), torch.randint(256, (32, 32), dtype=torch.uint8)], 1)
        linear.weight = GGUFParameter(blocks, quant_type=gguf.GGMLQuantizationType.Q8_0)
        return linear

    model = nn.Sequential(packed_linear(), *(nn.Sequential(nn.RMSNorm(32), packed_linear()) for _ in range(2)))
    expected = model(x := torch.randn(4, 32))
    actual = rewriter.optimize(model, backend="eager", strict=True)(x)
    assert (type(actual), rewriter.report(model).counts) == (torch.Tensor, {"rms_norm": 2})
    assert_close(actual, expected)


# The user's choices.


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_sdpa_kernel_inside_a_block_holds(backend):
    def function(q):
        with sdpa_kernel(SDPBackend.MATH):
            chosen = F.scaled_dot_product_attention(*[q.transpose(1, 2)] * 3)
        return F.scaled_dot_product_attention(*[chosen.transpose(1, 2)] * 3)

    model, q = rewriter.optimize(Function(function), backend=backend, disable="cpp_flash"), torch.randn(1, 4, 4, 16)
    assert_close(model(q), function(q))
    with torch.profiler.profile() as profile:
        model(q)
    ran = [event.name for event in profile.events() if event.name.startswith("aten::_scaled_dot_product")]
    assert ["flash" in name for name in ran] == [False, True]
    report = rewrite(function, q, kernels={"attention": "cpp_flash"})
    assert sorted("chooses MATH" in site.declined.get("cpp_flash", "") for site in report.matches) == [False, True]
    assert torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"platform": "cuda"}, "platform cuda was asked for"),
        ({"kernels": {"rms_norm": "npu_rms_norm"}}, "kernel npu_rms_norm was asked for"),
    ],
)
def test_a_choice_that_cannot_be_had_gives_a_warning(options, message):
    with pytest.warns(RewriteWarning, match=message):
        rewrite(norm, torch.randn(4, 8), **options)


# Gradients.


def by_jvp(model, x):
    return torch.func.jvp(model, (x,), (x.flip(0),))[1]


def by_dual_tensors(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.flip(0)))).tangent


@pytest.mark.parametrize("transform", [by_jvp, by_dual_tensors, lambda model, x: torch.func.vmap(model)(x)])
def test_a_transform_gets_the_original_code_for_that_call_alone(transform):
    reference, x = Stack(), torch.randn(2, 4, 16)
    model = rewriter.optimize(copy.deepcopy(reference), backend="eager", strict=True)
    with pytest.warns(RewriteWarning, match="forward-mode"):
        assert_close(transform(model, x), transform(reference, x))
    assert_close(model(x), reference(x))
    assert rewriter.report(model).counts == COUNTS


def with_gradients(x):
    with torch.enable_grad():
        return gelu(norm(x)).sum()


@pytest.mark.parametrize("function", [with_gradients, lambda x: by_jvp(norm, x) + torch.func.vmap(norm)(x)])
def test_gradients_inside_a_forward(function):
    model, x = rewriter.optimize(Function(function), backend="eager"), torch.randn(4, 8)
    x.requires_grad = function is with_gradients
    with pytest.warns(RewriteWarning, match="original code|cannot be captured"):
        ours, theirs = model(x), function(x)
    assert_close(ours, theirs)
    if x.requires_grad:
        assert_close(torch.autograd.grad(ours, x), torch.autograd.grad(theirs, x))


def test_a_write_to_a_part_of_a_weight():
    layer = nn.Linear(8, 8)
    model = rewriter.optimize(Function(lambda x: norm(x) * layer.weight[0].mul_(0.5)), backend="eager", strict=True)
    x, expected = torch.randn(4, 8), layer.weight[0] / 2
    assert_close(model(x), norm(x) * expected)


@pytest.mark.parametrize("write", [lambda y: y.pow_(2), lambda y: y.polygamma_(1), lambda y: y.pow_(y)])
def test_writes_whose_plain_form_has_another_signature(write):
    assert_matches("rms_norm", lambda x: norm(write(x.abs() + 1)), torch.randn(4, 8))


def test_weight_data():
    layer = nn.RMSNorm(8)
    report = assert_matches("rms_norm", lambda x: F.rms_norm(x, (8,), layer.weight.data), torch.randn(4, 8))
    assert report.fallbacks == []


def test_assigning_to_data_under_inference_mode():
    def function(x):
        x.data = x * 2
        return norm(x)

    model, x = rewriter.optimize(Function(function), backend="eager"), torch.randn(4, 8)
    with torch.inference_mode(), warnings.catch_warnings():
        warnings.simplefilter("ignore", RewriteWarning)
        assert_within_policy(model(x.clone()), function(x.clone()))


def test_rope_with_a_broadcasting_addcmul():
    def rope(x, table):
        pairs = x.reshape(*x.shape[:-1], -1, 1, 2)
        return (table[..., 0] * pairs[..., 0]).addcmul_(table[..., 1], pairs[..., 1]).reshape(x.shape)

    assert_matches("rope", rope, torch.randn(2, 3, 5, 16), torch.randn(1, 1, 5, 8, 2, 2))
