"""The CPU's int8 kernels against the plain form, with and without VNNI."""

import pytest
import torch
from helpers import error
from hypothesis import given
from hypothesis import strategies as st
from seeded import seeded
from test_native_kernels import portable

from rewriter._torch.operators import cpu_has_vnni
from rewriter.lossy.arithmetic import Multiplier, Norm, Quantized
from rewriter.lossy.operator import Input, Layer
from rewriter.platforms.cpu import int8, toolchain

pytestmark = pytest.mark.skipif(toolchain.instruction_set() is None, reason="needs an x86-64 CPU with AVX2")
PLAIN, CPP, ONEDNN = Multiplier("int8"), int8.CppInt8("int8"), int8.OneDnnInt8("int8")


@pytest.fixture(params=["native", "16-bit products", "emulated VNNI", "8 lanes"])
def build(request, monkeypatch):
    flags = {"emulated VNNI": ("-DLANES=16", "-DBF16_PAIRS=0"), "8 lanes": ("-DLANES=8", "-DBF16_PAIRS=0")}
    if request.param in flags:
        monkeypatch.setattr(toolchain, "library", lambda dtype: portable(flags[request.param], dtype))
    if request.param != "native":
        monkeypatch.setattr(int8, "uses_vnni", lambda: request.param == "emulated VNNI")


def run(kernel, x, weight, bias=None, gelu=False, norm=None, rotated=True):
    return Input(x, norm).afresh(kernel, Layer(weight, bias, gelu, ""), rotated)


@seeded(20)
@given(
    rows=st.sampled_from([1, 17, 100, 1100]),
    depth=st.sampled_from([16, 33, 64, 100, 384, 512, 1100]),
    columns=st.sampled_from([16, 50, 300]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_shape(build, rows, depth, columns, flags):
    x, weight = torch.randn(rows, depth + 3)[:, 3:], torch.randn(columns, depth)
    args = x, weight, torch.randn(columns) if flags[0] else None, flags[1], None, flags[2]
    assert error(run(CPP, *args), run(PLAIN, *args)) < 2e-3


def test_the_largest_numbers_do_not_saturate(build):
    x = Quantized(torch.full((7, 4096), -127, dtype=torch.int8), torch.ones(7), 1)
    x.values[1::2] = 127
    result = CPP.multiply(x, [torch.full((20, 4096), 127.0)], None, False, torch.float32)
    assert torch.equal(result, x.values[:, :20].float() * 127 * 4096)


@pytest.mark.skipif(not cpu_has_vnni(), reason="needs VNNI")
def test_onednn_gives_the_same_bits():
    args = torch.randn(1100, 200).bfloat16(), torch.randn(70, 200).bfloat16(), torch.randn(70).bfloat16(), True
    assert torch.equal(run(ONEDNN, *args), run(CPP, *args))


@pytest.mark.parametrize("rms", [False, True])
def test_the_norm_is_joined(rms):
    x, weight, rows = torch.randn(2, 9, 96) + 3, torch.randn(32, 96), torch.randn(2, 2, 1, 96)
    norm = Norm(None, None, torch.randn(96), None, 1e-3, True) if rms else Norm(*rows, None, None, 1e-3, False)
    assert error(run(CPP, x, weight, norm=norm), run(PLAIN, x, weight, norm=norm)) < 2e-3


@pytest.mark.parametrize("kernel", [PLAIN, CPP, Multiplier("fp8")], ids=["plain", "cpp", "fp8"])
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 2e7), (torch.float32, 1e30), (torch.float16, 6e4)])
def test_extreme_rows_stay_finite_and_apart(kernel, dtype, size):
    x, weight = torch.randn(6, 256).to(dtype), torch.eye(256, dtype=dtype)
    x[0], x[1], x[2, 5], x[3, 9], x[4] = 0, size, torch.nan, torch.inf, size * 1.09 * x[4].sign()
    result = run(kernel, x, weight)
    assert not result[0].any() and not result[2].isfinite().any() and not result[3].isfinite().all()
    assert all(error(result[row], x[row]) < 0.06 for row in (1, 4, 5))
