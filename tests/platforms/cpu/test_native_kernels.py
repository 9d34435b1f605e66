"""The C++ kernels against fp64, in every tiling. Those of AVX-512 are also built for AVX2 to be tested anywhere."""

import ctypes
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_within_policy, error
from hypothesis import given
from hypothesis import strategies as st
from seeded import seeded
from torch.utils._pytree import tree_map_only

from rewriter import ops
from rewriter.ops import fused
from rewriter.platforms.cpu import native_rows, toolchain
from rewriter.platforms.cpu.attention import cpu_attention, flash_attention
from rewriter.platforms.cpu.linear import cpp_linear, cpu_linear

pytestmark = pytest.mark.skipif(toolchain.instruction_set() is None, reason="needs an x86-64 CPU with AVX2")
BUILDS = {
    "fp32": (None, torch.float32),
    "bf16": (None, torch.bfloat16),
    "fp16": (None, torch.float16),
    "16 lanes": (("-DLANES=16", "-DBF16_PAIRS=0"), torch.float32),
    "16 lanes of bf16 pairs": (("-DLANES=16", "-DBF16_PAIRS=1"), torch.bfloat16),
}


@cache
def portable(flags, dtype):
    return ctypes.CDLL(str(toolchain.build([*toolchain.AVX2, *flags], dtype)))


@pytest.fixture(params=BUILDS)
def dtype(request, monkeypatch):
    flags, dtype = BUILDS[request.param]
    if flags:
        monkeypatch.setattr(toolchain, "library", lambda dtype: portable(flags, dtype))
    return dtype


def sdpa(query, key, value, keep, scale):
    mask = None if keep is None else keep[:, None, None]
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)


def check_attention(query, key, value, keep=None, scale=0.2):
    exact = sdpa(query.double(), key.double(), value.double(), keep, scale)
    eager = sdpa(query.contiguous(), key.contiguous(), value.contiguous(), keep, scale)
    assert_within_policy(flash_attention(query, key, value, keep, scale), eager, exact)


@seeded(25)
@given(
    queries=st.integers(8, 400),
    keys=st.integers(1, 600),
    size=st.sampled_from([16, 24, 40, 64, 72, 80, 96, 128, 256]),
    key_heads=st.integers(1, 3),
    group=st.integers(1, 2),
    masked=st.booleans(),
    layout=st.sampled_from(["heads first", "tokens first", "sliced", "channels apart"]),
)
def test_attention(dtype, queries, keys, size, key_heads, group, masked, layout):
    def tensor(heads, tokens):
        return {
            "heads first": lambda: torch.randn(2, heads, tokens, size, dtype=dtype),
            "tokens first": lambda: torch.randn(2, tokens, heads, size, dtype=dtype).transpose(1, 2),
            "sliced": lambda: torch.randn(2, heads, tokens, size + 3, dtype=dtype)[..., 1:-2],
            "channels apart": lambda: torch.randn(2, heads, size, tokens, dtype=dtype).mT,
        }[layout]()

    keep = torch.rand(2, keys) > 0.3 if masked else None
    check_attention(tensor(key_heads * group, queries), tensor(key_heads, keys), tensor(key_heads, keys), keep)


@seeded(20)
@given(queries=st.integers(1, 500), more_keys=st.sampled_from([0, 0, 1, 200, -1, -100]), group=st.integers(1, 2))
def test_causal_attention(dtype, queries, more_keys, group):
    query = torch.randn(2, 2 * group, queries, 24).to(dtype)
    key, value = torch.randn(2, 2, 2, max(queries + more_keys, 1), 24).to(dtype)

    def causal(*operands):
        return F.scaled_dot_product_attention(*operands, is_causal=True, scale=0.4, enable_gqa=True)

    actual = flash_attention(query, key, value, None, 0.4, True)
    assert_within_policy(actual, causal(query, key, value), causal(query.double(), key.double(), value.double()))


def test_a_later_key_does_not_reach_an_earlier_query(dtype):
    query, key, value = torch.randn(3, 1, 1, 300, 16).to(dtype)
    before = flash_attention(query, key, value, None, 0.25, True)
    key[..., 201, :], value[..., 201, :] = torch.nan, 1e4
    after = flash_attention(query, key, value, None, 0.25, True)
    assert torch.equal(after[..., :201, :], before[..., :201, :]) and after[..., 201:, :].isnan().all()


def test_attention_in_several_waves_with_sharp_scores(dtype):
    query, key, value = torch.randn(3, 2, 37, 200, 16).to(dtype)
    check_attention(query * 8, key * 8, value * 1e3)


def test_queries_that_overlap_in_memory(dtype):
    check_attention(torch.randn(1, 2, 103).to(dtype).unfold(-1, 64, 1), *torch.randn(2, 1, 2, 8, 64).to(dtype))


def test_no_keys_give_zeros_and_nan_stays_in_its_row(dtype):
    query, key, value = torch.randn(3, 2, 1, 50, 16).to(dtype)
    query[1, 0, 7, 3] = torch.nan
    out = flash_attention(query, key, value, torch.tensor([[False], [True]]), 0.25)
    assert not out[0].any()
    assert out[1, 0].isnan().any(-1).nonzero().tolist() == [[7]]


@seeded(25)
@given(
    rows=st.sampled_from([1, 4, 5, 13, 77, 130, 333, 1100]),
    columns=st.integers(1, 600),
    depth=st.integers(1, 600) | st.sampled_from([1536, 1601, 3100]),
    has_bias=st.booleans(),
    gelu=st.booleans(),
    transposed=st.booleans(),
)
def test_linear(dtype, rows, columns, depth, has_bias, gelu, transposed):
    x = torch.randn(rows, depth + 5).to(dtype)[:, 5:]
    weight = (torch.randn(columns, depth) * 2 / depth**0.5).to(dtype)
    bias = torch.randn(columns).to(dtype) if has_bias else None
    exact = F.linear(x.double(), weight.double(), bias.double() if has_bias else None)
    exact = F.gelu(exact, approximate="tanh") if gelu else exact
    out = cpp_linear(x, weight.mT.contiguous().mT if transposed else weight, bias, gelu)
    assert error(out, exact) <= max(1e-5, 1.01 * error(exact.to(dtype), exact))


def test_gelu_over_its_whole_range(dtype):
    x = torch.cat([torch.linspace(-12, 12, 997), torch.tensor([-6e4, -100, 100, 6e4, torch.nan])]).to(dtype)[:, None]
    out = cpp_linear(x, torch.ones(1, 1, dtype=dtype), None, True)
    torch.testing.assert_close(out, F.gelu(x.double(), approximate="tanh").to(dtype), equal_nan=True)


def check_rows(kernel, op, *args):
    precise = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, args)
    assert_within_policy(kernel(*args), op.plain(*args), op.plain(*precise))


@seeded(25)
@given(
    size=st.sampled_from([2, 16, 24, 40, 72, 128]),
    norm_axes=st.integers(1, 2),
    interleaved=st.booleans(),
    table=st.sampled_from([(), (7, 1), (2, 7, 1), (2, 7, 3)]),
)
def test_norm_rope(dtype, size, norm_axes, interleaved, table):
    streams = [torch.randn(2, 3, 7, size + 1).to(dtype)[..., 1:].transpose(1, 2), torch.randn(2, 50, 3, size).to(dtype)]
    weights = [torch.randn(size * 3 ** (norm_axes - 1)).to(dtype), None]
    cosines, sines = ([torch.randn(*table, 2 * size)[..., ::2], None] for _ in range(2))
    check_rows(
        native_rows.norm_rope, fused.norm_rope, streams, weights, cosines, sines, 0.1, norm_axes, interleaved, -3
    )


@seeded(25)
@given(width=st.integers(8, 200), rms=st.booleans(), wide=st.booleans(), affine=st.booleans(), rank=st.integers(2, 4))
def test_residual_norm(dtype, width, rms, wide, affine, rank):
    x, y = torch.randn(2, *[3, 2, 40][1 - rank :], width + 2).to(dtype)[..., 2:]
    rows = [
        torch.randn(shape).to(torch.float32 if wide else dtype) for shape in (x.shape, [width], x[..., :1, :].shape)
    ]
    norm = rows[:2], rows[2:], *([rows[1], -rows[1]] if affine else [None, None]), 0.1, rms
    check_rows(native_rows.residual_norm, fused.residual_norm, x, torch.rand(40, 1) > 0.5, rows[1:], y, *norm)


@pytest.mark.parametrize("name", toolchain.INSTRUCTION_SETS)
def test_every_instruction_set_builds(name):
    assert toolchain.build(toolchain.INSTRUCTION_SETS[name], torch.bfloat16).read_bytes().startswith(b"\x7fELF")


def test_the_operators_pass_opcheck():
    x, matrix = torch.randn(2, 2, 40, 16), torch.randn(16, 16)
    for operator, args in [
        (cpu_attention, (x.transpose(0, 1), x, x, torch.rand(2, 40) > 0.5, 0.3)),
        (cpu_linear, (x, matrix, matrix[0], True, "cpp_gemm")),
        (ops.gelu_mlp.target, (x, matrix, None, matrix, matrix[0])),
        (ops.rms_norm.target, (x, matrix[0], 0.1)),
        (ops.modulated_norm.target, (x, x[0], x[1], None, None, 0.1, False)),
        (ops.rope.target, (x, x[0], x[1], True)),
        (ops.attention.target, (x, x, x, None, None, True, False)),
    ]:
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}
