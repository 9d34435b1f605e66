import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, assert_refuses, rewrite

HALF, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


def variance(x):
    return x.pow(2).mean(-1, keepdim=True)


def llama(x, w):
    wide = x.float()
    return w * (wide * torch.rsqrt(variance(wide) + 1e-6)).to(x.dtype)


def gemma(x, w):
    return (x.float() * torch.rsqrt(variance(x.float()) + 1e-6) * (1 + w.float())).type_as(x)


def operands(dtype=FP32, weight_dtype=FP32):
    return torch.randn(8, 8, 8).to(dtype), torch.randn(8).to(weight_dtype)  # equal sizes hide no wrong axis


SPELLINGS = {
    "llama": llama,
    "gemma": gemma,
    "no weight": lambda x, w: x * torch.rsqrt(variance(x) + 0.25),
    "no epsilon": lambda x, w: x * variance(x).rsqrt() * w,
    "swapped": lambda x, w: w * (torch.rsqrt(0.5 + (x * x).mean(dim=2, keepdim=True)) * x),
    "weight first": lambda x, w: w * x / torch.sqrt(x.square().mean(-1, True) + 0.1),
    "one over root": lambda x, w: x * (1 / (variance(x) + 0.1).sqrt()) * w,
    "power": lambda x, w: x * (variance(x) + 0.1) ** -0.5 * w,
    "in place": lambda x, w: x.mul(variance(x).add_(0.1).rsqrt_()).mul_(w),
    "sum": lambda x, w: x * torch.rsqrt((x * x).sum(-1, keepdim=True) / x.shape[-1] + 0.1) * w,
    "summed in fp32": lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, True, dtype=FP32) + 0.1),
    "length": lambda x, w: x / (x.norm(dim=-1, keepdim=True) ** 2 / 8 + 0.1).sqrt() * w,
    "axis put back": lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1) + 0.1)[..., None] * w,
    "aliases": lambda x, w: torch.divide(x, torch.sqrt(torch.multiply(x, x).mean(-1).unsqueeze(-1) + 0.1)),
    "tensor epsilon": lambda x, w: x * torch.rsqrt(variance(x) + torch.tensor(0.1)),
    "stock": lambda x, w: F.rms_norm(x, (8,), w, 0.1),
    "stock defaults": lambda x, w: F.rms_norm(x * 1e-4, (8,)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    assert_matches("rms_norm", SPELLINGS[name], *operands())


@pytest.mark.parametrize("function", [llama, gemma])
@pytest.mark.parametrize("dtypes", [(BF16, BF16), (BF16, FP32), (FP32, BF16), (HALF, HALF), (HALF, FP32), (HALF, BF16)])
def test_each_pair_of_dtypes(function, dtypes):
    assert_matches("rms_norm", function, *operands(*dtypes))


def test_stock_default_epsilon_in_half_precision():
    assert_matches("rms_norm", lambda x: F.rms_norm(x, (8,)), (torch.randn(4, 8) * 1e-3).bfloat16())


def test_fp16_near_overflow_stays_finite():
    x, w = operands(HALF, HALF)
    assert_matches("rms_norm", llama, (x * 3e4).clamp(-6e4, 6e4), w)


def test_float64_keeps_its_range():
    x = torch.randn(4, 8) * 1e30
    assert_matches("rms_norm", lambda x: (x.double() * torch.rsqrt(variance(x.double()) + 1e-6)).float(), x)


@pytest.mark.parametrize("shape", [(8, 1), (8, 1, 1), (8, 8, 8, 8), ()])
def test_a_factor_that_is_no_weight_stays_outside(shape):
    assert_matches("rms_norm", SPELLINGS["swapped"], torch.randn(8, 8, 8), torch.randn(shape))


LOOK_ALIKES = {
    "axis": ("over axis 1, not the last", lambda x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.1)),
    "two axes": ("over axes [1, 2]", lambda x: x * torch.rsqrt(x.pow(2).mean((1, 2), keepdim=True) + 0.1)),
    "no keepdim": ("drops its axis", lambda x: x * torch.rsqrt(x.pow(2).mean(-1) + 0.1)),
    "stock over two axes": ("last 2 axes", lambda x: F.rms_norm(x, (8, 8))),
    "sum": (None, lambda x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 0.1)),
    "another count": ("not divided by the number", lambda x: x * torch.rsqrt(x.pow(2).sum(-1, True) / 7 + 0.1)),
    "layer norm": (None, lambda x: (c := x - x.mean(-1, keepdim=True)) * torch.rsqrt(variance(c) + 0.1)),
    "fourth power": (None, lambda x: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 0.1)),
    "epsilon outside": (None, lambda x: x / (variance(x).sqrt() + 0.1)),
    "times the root": (None, lambda x: x * torch.sqrt(variance(x) + 0.1)),
    "another tensor": (None, lambda x: x.flip(0) * torch.rsqrt(variance(x) + 0.1)),
    "rounded input": (None, lambda x: x.half().float() * torch.rsqrt(variance(x) + 0.1)),
    "rounded variance": (
        "rounded to bfloat16",
        lambda x: x * torch.rsqrt(variance(x).bfloat16().float() + 0.1),
    ),
    "integer variance": (None, lambda x: x * torch.rsqrt(variance(x).int().float() + 0.1)),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes(name):
    assert_refuses("rms_norm", *LOOK_ALIKES[name], torch.randn(8, 8, 8))


def test_alpha_scales_the_epsilon():
    rewrite(lambda x: x * torch.rsqrt(torch.add(variance(x), 0.1, alpha=5)), torch.randn(4, 8))
