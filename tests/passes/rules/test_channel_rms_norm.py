"""The norm and the causal convolutions of a video VAE."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, Spy, assert_matches, assert_refuses, newer_dynamo, rewrite

import rewriter


def operands(dtype=torch.float32, weight=(4, 1, 1)):
    x = torch.randn(2, 4, 4, 4)
    x[0, :, 0, 0] = 0
    return [x.to(dtype), torch.randn(weight).to(dtype), torch.randn(weight).to(dtype)]


SPELLINGS = {
    "plain": lambda x, gamma, bias: F.normalize(x, dim=1) * 2.0 * gamma,
    "diffusers'": lambda x, gamma, bias: F.silu(F.normalize(x.float(), dim=1).to(x.dtype) * 2.0 * gamma + 0.0),
    "a bias": lambda x, gamma, bias: F.silu(gamma * F.normalize(x, dim=-3, eps=0.5) + bias),
    "written": lambda x, gamma, bias: x / x.norm(2, 1, True).clamp(min=1e-3) * (2.0 * gamma),
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_spellings(name, dtype):
    assert_matches("channel_rms_norm", SPELLINGS[name], *operands(dtype))


@pytest.mark.parametrize(
    ("reason", "function", "weight"),
    [
        ("not taken along axis 1", lambda x, gamma, _: F.normalize(x, dim=2) * gamma, (4, 1, 1)),
        ("of order 1", lambda x, gamma, _: F.normalize(x, p=1, dim=1) * gamma, (4, 1, 1)),
        (None, lambda x, gamma, _: F.normalize(x, dim=1) * gamma, (4,)),
        (None, lambda x, gamma, _: F.normalize(x, dim=1), (4, 1, 1)),
    ],
)
def test_look_alikes(reason, function, weight):
    assert_refuses("channel_rms_norm", reason, function, *operands(weight=weight))


def test_a_norm_that_is_also_used_before_silu_leaves_that_outside():
    def function(x, gamma, _):
        return (y := F.normalize(x, dim=1) * gamma), F.silu(y)

    assert_matches("channel_rms_norm", function, *operands())


@pytest.mark.parametrize(
    ("frames", "padding", "options", "is_flat"),
    [
        (1, {"pad": (1, 1, 2, 2, 2, 0)}, {}, True),
        (1, {"pad": (0, 0, 1, 1, 1, 1)}, {"stride": 2, "dilation": (1, 1, 2)}, True),
        (2, {"pad": (1, 1, 1, 1, 2, 0)}, {}, False),
        (1, {"pad": (1, 1, 1, 1, 3, 0)}, {}, False),
        (1, {"pad": (1, 0, 1, 1, 2, 0)}, {}, False),
        (1, {"pad": (1, 1, 1, 1, 2, 0)}, {"padding": 1}, False),
        (1, {"pad": (1, 1, 1, 1, 2, 0), "value": 0.5}, {}, False),
        (1, {"pad": (1, 1, 1, 1, 2, 0), "mode": "replicate"}, {}, False),
    ],
)
@newer_dynamo
def test_taps_that_meet_only_zeros_are_dropped(frames, padding, options, is_flat):
    given = torch.randn(2, 3, frames, 6, 7), torch.randn(4, 3, 3, 3, 3), torch.randn(4)
    rewrite(lambda x, w, b: F.conv3d(F.pad(x, **padding), w, b, **options), *given, backend=(spy := Spy()))
    assert ("aten.conv2d" in spy.operators, "aten.conv3d" in spy.operators) == (is_flat, not is_flat)


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_dropped_tap_that_is_not_finite_still_spoils_its_channel(has_bias):
    def function(x, weight, bias):
        return F.conv3d(F.pad(x, (1, 1, 1, 1, 2, 0)), weight, bias if has_bias else None)

    given = torch.randn(2, 3, 1, 6, 7), torch.randn(4, 3, 3, 3, 3), torch.randn(4)
    given[1][2, 1, 0, 1, 1] = torch.inf
    model = rewriter.optimize(Function(function), backend="eager", check=False)
    torch.testing.assert_close(model(*given), function(*given), equal_nan=True)
