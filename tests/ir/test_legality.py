"""What the engine checks for every rule: other users of an intermediate, and writes part-way through."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, assert_matches, assert_refuses, assert_within_policy, rewrite

import rewriter

# Each op as a function of x and of `tap`, which sees every intermediate.
OPS = {
    "gelu_mlp": lambda x, tap: F.linear(tap(F.gelu(tap(F.linear(x, x[0])), approximate="tanh")), x[1]),
    "rms_norm": lambda x, tap: x * tap(torch.rsqrt(tap(tap(tap(x.pow(2)).mean(-1, keepdim=True)) + 0.1))),
    "modulated_norm": lambda x, tap: tap(tap(F.layer_norm(x, (8,))) * (1 + x[0])) + x[1],
    "rope": lambda x, tap: tap(x * x[0]) + tap(tap(torch.cat([tap(-x[..., 4:]), x[..., :4]], -1)) * x[1]),
}
INTERMEDIATES = [(op, n) for op, count in zip(OPS, (2, 4, 2, 4), strict=True) for n in range(count)]


def tapped(op, index, action):
    def function(x):
        seen, extras = [], []

        def tap(value):
            if len(seen) == index:
                extras.append(action(x, value))
            seen.append(value)
            return value

        return OPS[op](x, tap), extras

    return function


@pytest.fixture
def x():
    return torch.randn(2, 8, 8)


@pytest.mark.parametrize("op", OPS)
def test_untapped(op, x):
    assert_matches(op, tapped(op, -1, None), x)


@pytest.mark.parametrize(("op", "index"), INTERMEDIATES)
def test_an_intermediate_is_returned(op, index, x):
    assert_refuses(op, "is also returned", tapped(op, index, lambda x, value: value), x)


@pytest.mark.parametrize(("op", "index"), INTERMEDIATES)
def test_an_intermediate_is_used_again(op, index, x):
    assert_refuses(op, "used elsewhere", tapped(op, index, lambda x, value: value.sum()), x)


@pytest.mark.parametrize(("op", "index"), INTERMEDIATES)
def test_an_intermediate_is_written_through_a_view(op, index, x):
    assert op not in rewrite(tapped(op, index, lambda x, value: value[0].mul_(2).sum()), x).counts


@pytest.mark.parametrize("op", OPS)
def test_the_input_is_written_part_way(op, x):
    assert_refuses(op, "`add_` writes", tapped(op, 0, lambda x, value: x[0].add_(1).sum()), x)


@pytest.mark.parametrize("op", OPS)
def test_an_unrelated_write_or_a_shape_query_is_harmless(op, x):
    assert_matches(op, tapped(op, 0, lambda x, value: value.new_ones(value.shape)[0].add_(1)), x, backend="aot_eager")


def test_inputs_that_share_memory_on_a_later_call(x):
    def function(x, other):
        variance = x.pow(2).mean(-1, keepdim=True)
        other.add_(1)
        return x * torch.rsqrt(variance + 0.1)

    model = rewriter.optimize(Function(function), backend="eager")
    model(x.clone(), x.clone())
    ours, theirs = x.clone(), x.clone()
    assert_within_policy(model(ours, ours[:]), function(theirs, theirs[:]))


def test_an_in_place_form_whose_old_value_has_a_view(x):
    def function(x):
        normed = F.layer_norm(x, (8,))
        row = normed[0]
        return normed.mul_(1 + x[0]).add_(x[1]), row

    assert not rewrite(function, x).counts


def test_an_in_place_form_on_the_callers_tensor(x):
    assert not rewrite(lambda x: x.mul_(torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)), x).counts


def test_a_rounding_on_purpose_survives_inductor(x):
    rewrite(lambda x: (x * 3).bfloat16().float() * 5, x, backend="auto")
