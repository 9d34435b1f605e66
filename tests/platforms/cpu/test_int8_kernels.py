"""The CPU's int8 kernels against the plain form, with and without VNNI."""

import pytest
import torch
from helpers import error
from hypothesis import given
from hypothesis import strategies as st
from seeded import seeded
from test_native_kernels import portable

from rewriter import ops
from rewriter._torch.operators import cpu_has_vnni
from rewriter.ir.kernel import call_with, named
from rewriter.lossy.switched import Input, Layer
from rewriter.ops import quantized
from rewriter.ops.quantized import quantized_attention
from rewriter.platforms.cpu import attention, int8, toolchain
from rewriter.platforms.cpu.attention import flash_attention

pytestmark = pytest.mark.skipif(toolchain.instruction_set() is None, reason="needs an x86-64 CPU with AVX2")


def functions(name):
    return [lambda *args, k=k: call_with(k.run, named(k, args)) for k in int8.KERNELS if k.name == name]


PLAIN, CPP, ONEDNN = quantized.OPS, functions("cpp_int8"), functions("onednn_int8")


@pytest.fixture(params=["native", "16-bit products", "emulated VNNI", "8 lanes"])
def build(request, monkeypatch):
    flags = {"emulated VNNI": ("-DLANES=16", "-DBF16_PAIRS=1"), "8 lanes": ("-DLANES=8", "-DBF16_PAIRS=0")}
    if request.param in flags:
        monkeypatch.setattr(toolchain, "library", lambda dtype: portable(flags[request.param], dtype))
    if request.param != "native":
        for module in (int8, attention):
            monkeypatch.setattr(module, "uses_vnni", lambda: request.param == "emulated VNNI")


def run(kernel, x, weight, bias=None, gelu=False, norm=(), rotated=True, precision="int8"):
    source = Input(x, precision, norm[:4], *norm[4:])
    return source.times(Layer(weight, bias, gelu), source.group(rotated), kernel)


@seeded(20)
@given(
    rows=st.sampled_from([1, 17, 100, 1100]),
    depth=st.sampled_from([16, 33, 64, 100, 384, 512, 1100]),
    columns=st.sampled_from([16, 50, 300]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_shape(build, rows, depth, columns, flags):
    x, weight = torch.randn(rows, depth + 3)[:, 3:], torch.randn(columns, depth)
    args = x, weight, torch.randn(columns) if flags[0] else None, flags[1], (), flags[2]
    assert error(run(CPP, *args), run(PLAIN, *args)) < 2e-3


def test_the_largest_numbers_do_not_saturate(build):
    values = torch.full((7, 4096), -127, dtype=torch.int8)
    values[1::2] = 127
    result = CPP[1](values, torch.ones(7), torch.full((20, 4096), 127.0), None, None, False, 1, torch.float32)
    assert torch.equal(result, values[:, :20].float() * 127 * 4096)


@pytest.mark.skipif(not cpu_has_vnni(), reason="needs VNNI")
def test_onednn_gives_the_same_bits():
    args = torch.randn(1100, 200).bfloat16(), torch.randn(70, 200).bfloat16(), torch.randn(70).bfloat16(), True
    assert torch.equal(run(ONEDNN, *args), run(CPP, *args))


@pytest.mark.parametrize("rms", [False, True])
def test_the_norm_is_joined(rms):
    x, weight, rows = torch.randn(2, 9, 96) + 3, torch.randn(32, 96), torch.randn(2, 2, 1, 96)
    norm = (None, None, torch.randn(96), None, 1e-3, True) if rms else (*rows, None, None, 1e-3, False)
    assert error(run(CPP, x, weight, norm=norm), run(PLAIN, x, weight, norm=norm)) < 2e-3


@pytest.mark.parametrize(
    ("kernel", "precision"), [(PLAIN, "int8"), (CPP, "int8"), (PLAIN, "fp8")], ids=["plain", "cpp", "fp8"]
)
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 2e7), (torch.float32, 1e30), (torch.float16, 6e4)])
def test_extreme_rows_stay_finite_and_apart(kernel, precision, dtype, size):
    x, weight = torch.randn(6, 256).to(dtype), torch.eye(256, dtype=dtype)
    x[0], x[1], x[2, 5], x[3, 9], x[4] = 0, size, torch.nan, torch.inf, size * 1.09 * x[4].sign()
    result = run(kernel, x, weight, precision=precision)
    assert not result[0].any() and not result[2].isfinite().any() and not result[3].isfinite().all()
    assert all(error(result[row], x[row]) < 0.06 for row in (1, 4, 5))


@seeded(20)
@given(
    queries=st.integers(8, 220),
    keys=st.integers(1, 420),
    size=st.sampled_from([16, 24, 72, 128, 256]),
    group=st.integers(1, 2),
    mask=st.sampled_from(["", "padding", "causal"]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_attention_in_int8(build, queries, keys, size, group, mask, dtype):
    query = torch.randn(2, queries, 2 * group, size).to(dtype).transpose(1, 2)
    key, value = (torch.randn(2, 2, 2, keys, size) + 5 * torch.randn(size)).to(dtype)  # they share a large mean
    keep = torch.rand(2, keys) > 0.3 if mask == "padding" else None
    rest = None if keep is None else keep[:, None, None], size**-0.5, mask == "causal", True
    exact = ops.attention.plain(query.double(), key.double(), value.double(), *rest)
    plain = quantized_attention.plain(query, key, value, *rest)
    if keep is not None:
        key = key.masked_fill(~keep[:, None, :, None], torch.nan)
    ours = flash_attention(query, key, value, keep, *rest[1:3], False, True)
    assert error(ours, plain) < (1e-3 if dtype == torch.float32 else 5e-3) and error(plain, exact) < 0.01
