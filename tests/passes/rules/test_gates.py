"""gated_residual and swiglu."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, assert_refuses, rewrite


def operands(gate=(8, 1, 8), dtype=torch.float32):
    return [torch.randn(shape).to(dtype) for shape in ((8, 8, 8), gate, (8, 8, 8))]


RESIDUALS = {
    "plain": lambda x, gate, y: x + gate * y,
    "swapped": lambda x, gate, y: y * gate + x,
    "addcmul": lambda x, gate, y: x.addcmul(y, gate),
    "in place": lambda x, gate, y: x.sin().add_(y.cos().mul_(gate)),
    "upcast": lambda x, gate, y: (x.float() + y * gate.float()).type_as(x),
}


@pytest.mark.parametrize("name", RESIDUALS)
@pytest.mark.parametrize(("gate", "dtype"), [((8, 1, 8), torch.bfloat16), ((8, 8, 8), torch.float32)])
def test_gated_residual(name, gate, dtype):
    assert_matches("gated_residual", RESIDUALS[name], *operands(gate, dtype))


NOT_RESIDUALS = {
    "a difference": lambda x, gate, y: x - gate * y,
    "a shift": lambda x, gate, y: gate + x * y,
    "a blend": lambda x, gate, y: x * gate + y * gate.cos(),
    "a number": lambda x, gate, y: x + 0.5 * y,
    "a modulation": lambda x, gate, y: x + y * (1 + gate),
    "a scaled norm": lambda x, gate, y: x + F.layer_norm(y, (8,)) * gate,
}


@pytest.mark.parametrize("name", NOT_RESIDUALS)
def test_not_a_gated_residual(name):
    assert_refuses("gated_residual", None, NOT_RESIDUALS[name], *operands())


def test_a_gate_on_a_normed_branch():
    report = rewrite(lambda x, gate, y: x + gate * F.rms_norm(y, (8,), gate[0, 0]), *operands())
    assert report.counts == {"rms_norm": 1, "gated_residual": 1}


GLUS = {
    "gate first": lambda a, b: F.silu(a) * b,
    "gate second": lambda a, b: a * F.silu(b),
    "by sigmoid": lambda a, b: a * a.sigmoid() * b,
    "regrouped": lambda a, b: b * a * a.sigmoid(),
    "gelu": lambda a, b: a * F.gelu(b),
    "tanh gelu": lambda a, b: F.gelu(a, approximate="tanh") * b,
    "upcast": lambda a, b: (F.silu(a.float()) * b.float()).to(a.dtype),
}


@pytest.mark.parametrize("name", GLUS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_swiglu(name, dtype):
    assert_matches("swiglu", lambda x: GLUS[name](*x.chunk(2, -1)), torch.randn(4, 8, 16).to(dtype))


@pytest.mark.parametrize(
    "glu", [lambda a, b: a.sigmoid() * b, lambda a, b: F.silu(a) * b[0], lambda a, b: a * b.sigmoid() * a]
)
def test_not_a_swiglu(glu):
    assert_refuses("swiglu", None, glu, *torch.randn(2, 8, 8))
