import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, assert_refuses, rewrite


def norm(x):
    return F.layer_norm(x, x.shape[-1:], eps=0.01)


def written(x, axis=-1, spread=lambda x, centred: centred.pow(2).mean(-1, keepdim=True)):
    centred = x - x.mean(axis, keepdim=True)
    return centred / torch.sqrt(spread(x, centred) + 0.01)


def modulate(x, scale, shift):
    return norm(x) * (1 + scale) + shift


def operands(shape=(8, 1, 8), dtype=torch.float32):
    return [torch.randn(size).to(dtype) for size in ((8, 8, 8), shape, shape)]


SPELLINGS = {
    "plain": modulate,
    "swapped": lambda x, scale, shift: shift + (scale + 1.0) * norm(x),
    "addcmul": lambda x, scale, shift: torch.addcmul(shift, norm(x), 1 + scale),
    "distributed": lambda x, scale, shift: (n := norm(x)) + n * scale + shift,
    "in place": lambda x, scale, shift: norm(x).mul_(scale + 1).add_(shift),
    "view of the sum": lambda x, scale, shift: norm(x) * (1 + scale[:, 0])[:, None, :] + shift,
    "affine": lambda x, scale, shift: F.layer_norm(x, (8,), x[0, 0], x[0, 1]) * (1 + scale) + shift,
    "weight apart": lambda x, scale, shift: norm(x) * x[0, 0] * (1 + scale) + shift,
    "written": lambda x, scale, shift: written(x) * (1 + scale) + shift,
    "written affine": lambda x, scale, shift: (written(x) * x[0, 0] + x[0, 1]) * (1 + scale) + shift,
    "var": lambda x, scale, shift: written(x, spread=lambda x, _: x.var(-1, False, True)) * (1 + scale) + shift,
    "correction": lambda x, scale, shift: (
        written(x, spread=lambda x, _: x.var(-1, correction=0, keepdim=True)) * (1 + scale) + shift
    ),
    "var_mean": lambda x, scale, shift: (
        (x - (vm := torch.var_mean(x, -1, keepdim=True, correction=0))[1]) * (vm[0] + 0.1).rsqrt() * (1 + scale) + shift
    ),
    "upcast": lambda x, scale, shift: (norm(x.float()) * (1 + scale.float()) + shift.float()).type_as(x),
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_spellings(name, dtype):
    assert_matches("modulated_norm", SPELLINGS[name], *operands(dtype=dtype))


@pytest.mark.parametrize("shape", [(8, 8, 8), (1, 1, 8), (8, 8), (8,)])
def test_per_token_and_shared_modulation(shape):
    assert_matches("modulated_norm", modulate, *operands(shape))


def test_over_rms_norm_both_sites_count():
    report = rewrite(lambda x, scale, shift: F.rms_norm(x, (8,), x[0, 0], 0.1) * (1 + scale) + shift, *operands())
    assert report.counts == {"rms_norm": 1, "modulated_norm": 1}


def test_two_norms_may_share_their_gain():
    def twice(x, scale, shift):
        gain = 1 + scale
        return norm(x) * gain + shift, norm(x.flip(1)) * gain + shift

    assert rewrite(twice, *operands()).counts == {"modulated_norm": 2}


LOOK_ALIKES = {
    "constant": ("added to 2, not to 1", lambda x, scale, shift: norm(x) * (2 + scale) + shift),
    "minus scale": (None, lambda x, scale, shift: norm(x) * (1 - scale) + shift),
    "minus shift": (None, lambda x, scale, shift: norm(x) * (1 + scale) - shift),
    "alpha": (None, lambda x, scale, shift: torch.add(norm(x) * (1 + scale), shift, alpha=2)),
    "value": (None, lambda x, scale, shift: torch.addcmul(shift, norm(x), 1 + scale, value=2)),
    "mean over tokens": ("over axis 1", lambda x, scale, shift: written(x, 1) * (1 + scale) + shift),
    "unbiased": (
        "Bessel",
        lambda x, scale, shift: written(x, spread=lambda x, _: x.var(-1, keepdim=True)) * (1 + scale) + shift,
    ),
    "two axes": ("last 2 axes", lambda x, scale, shift: F.layer_norm(x, (8, 8)) * (1 + scale) + shift),
    "along tokens": ("does not run along the last", lambda x, scale, shift: modulate(x, scale.mT, shift)),
    "enlarging": ("larger shape", lambda x, scale, shift: modulate(x[:1], scale, shift)),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes(name):
    assert_refuses("modulated_norm", *LOOK_ALIKES[name], *operands())


def by_moments(x, square=lambda mean: mean * mean):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt(x.square().mean(-1, keepdim=True) - square(mean) + 0.01)


@pytest.mark.parametrize("square", [lambda mean: mean * mean, torch.square])
def test_a_variance_from_two_moments(square):
    assert_matches("modulated_norm", lambda x, scale, shift: by_moments(x, square) * (1 + scale) + shift, *operands())


def test_two_moments_that_are_no_variance():
    def function(x, scale, shift):
        return by_moments(x, lambda mean: mean * mean.abs()) * (1 + scale) + shift

    assert_refuses("modulated_norm", None, function, *operands())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(8, 1, 8), (8, 8, 8), (8, 8)])
def test_a_scale_with_no_shift(shape, dtype):
    assert_matches("modulated_norm", lambda x, scale, _: norm(x) * (1 + scale), *operands(shape, dtype))


def test_a_scale_with_no_shift_joins_the_residual_before_it():
    def function(x, scale, y):
        x = x + y * scale.tanh()
        return x, F.rms_norm(x, [512], eps=1e-6) * (1 + scale)

    x, scale, y = torch.randn(2, 128, 512), torch.randn(2, 1, 512), torch.randn(2, 128, 512)
    report = rewrite(function, x, scale, y, kernels={"residual_norm": "cpp_residual_norm"})
    assert [group.op for group in report.fusions] == ["residual_norm"]


@pytest.mark.parametrize(
    ("reason", "function", "shape"),
    [
        (None, lambda x, scale, _: norm(x) * (2 + scale), (8, 1, 8)),
        (None, lambda x, scale, _: norm(x) * scale, (8, 1, 8)),
        (None, lambda x, scale, _: norm(x) * (1 + scale), (8,)),
        ("does not run along the last axis", lambda x, scale, _: norm(x) * (1 + scale), (8, 8, 1)),
    ],
)
def test_not_a_scale_with_no_shift(reason, function, shape):
    assert_refuses("modulated_norm", reason, function, *operands(shape))
