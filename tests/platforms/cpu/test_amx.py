"""The AMX kernels: on the tiles where the CPU has them, and on any CPU with the tile instructions emulated."""

import copy
import ctypes
import shutil
import subprocess
from functools import cache

import pytest
import qwen
import torch
import torch.nn.functional as F
from helpers import assert_within_policy, error, rewrite
from hypothesis import given
from hypothesis import strategies as st
from seeded import seeded
from toys import Stack

import rewriter
from rewriter.ops.quantized import group_for
from rewriter.platforms.cpu import amx, toolchain
from rewriter.platforms.cpu.attention import flash_attention
from rewriter.platforms.cpu.int8 import cpu_int8_linear, cpu_quantize
from rewriter.platforms.cpu.linear import cpp_linear

pytestmark = pytest.mark.skipif(toolchain.instruction_set() is None, reason="needs an x86-64 CPU with AVX2")
BF16 = torch.bfloat16


@cache
def emulated(dtype):
    return ctypes.CDLL(str(toolchain.build([*toolchain.AVX2, "-DLANES=16", "-DBF16_PAIRS=1"], dtype, "amx")))


@pytest.fixture(params=["emulated", "real"])
def tiles(request, monkeypatch):
    if request.param == "emulated":
        monkeypatch.setattr(amx, "library", emulated)
    elif not amx.capability().available:
        pytest.skip(amx.capability().detail)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def check_attention(query, key, value, keep=None, scale=0.2, causal=False):
    def sdpa(*operands):
        mask = None if keep is None else keep[:, None, None]
        operands = [x.contiguous() for x in operands]
        return F.scaled_dot_product_attention(*operands, mask, is_causal=causal, scale=scale, enable_gqa=True)

    actual = flash_attention(query, key, value, keep, scale, causal, on_tiles=True)
    assert_within_policy(actual, sdpa(query, key, value), sdpa(query.double(), key.double(), value.double()))


@seeded(30)
@given(
    queries=st.integers(8, 200),
    keys=st.one_of(st.integers(1, 330), st.sampled_from([32, 256, 257, 1100])),
    size=st.sampled_from([16, 24, 40, 64, 72, 96, 128, 160, 256]),
    heads=st.sampled_from([(1, 1), (2, 1), (4, 2)]),
    mask=st.sampled_from(["", "padding", "causal"]),
    layout=st.sampled_from(["heads first", "tokens first", "sliced"]),
)
def test_attention(tiles, queries, keys, size, heads, mask, layout):
    def tensor(heads, tokens):
        if layout == "tokens first":
            return torch.randn(2, tokens, heads, size, dtype=BF16).transpose(1, 2)
        padded = torch.full((2, heads, tokens, size + 3 * (layout == "sliced")), torch.nan, dtype=BF16)
        return padded[..., -size:].normal_()

    keep = torch.rand(2, keys) > 0.3 if mask == "padding" else None
    check_attention(
        tensor(heads[0], queries), tensor(heads[1], keys), tensor(heads[1], keys), keep, 0.2, mask == "causal"
    )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("count", [1, 7])
def test_attention_in_several_waves_tasks_and_spans(tiles, threads, causal, count):
    threads(count)
    check_attention(*torch.randn(3, 1, 1, 1500, 16).to(BF16), causal=causal)
    check_attention(*torch.randn(3, 2, 37, 70, 16).to(BF16), causal=causal)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("sharpness", "size", "scale"), [(8, 1, 0.25), (30, 1, -0.25), (5, 1e30, 0.25), (2e7, 2e7, 0.25), (1, 1, 0)]
)
def test_attention_is_right_for_any_scores(tiles, sharpness, size, scale, causal):
    query, key, value = torch.randn(3, 1, 2, 300, 16)
    key[..., :32, :] *= 0.01  # so the first block says nothing of the later ones
    operands = [x.to(BF16) for x in (query * sharpness, key * sharpness, value * size)]
    scores = operands[0].double() @ operands[1].double().mT * scale
    scores = scores.masked_fill(~torch.ones(300, 300, dtype=torch.bool).tril(), -torch.inf) if causal else scores
    assert (
        error(flash_attention(*operands, None, scale, causal, True), scores.softmax(-1) @ operands[2].double()) < 0.004
    )


def test_no_keys_give_zeros_and_nan_stays_in_its_rows(tiles):
    query, key, value = torch.randn(3, 2, 1, 300, 16).to(BF16)
    before = flash_attention(query, key, value, None, 0.25, True, True)
    key[..., 201, :] = torch.nan
    after = flash_attention(query, key, value, None, 0.25, True, True)
    assert error(after[..., :201, :], before[..., :201, :]) < 0.004 and after[..., 201:, :].isnan().all()
    query[1, 0, 7, 3], keep = torch.nan, torch.tensor([[False], [True]]) & (torch.arange(300) != 201)
    out = flash_attention(query, key, value, keep, 0.25, False, True)
    assert not out[0].any() and out[1, 0].isnan().any(-1).nonzero().tolist() == [[7]]


@seeded(15)
@given(
    queries=st.integers(8, 100),
    keys=st.integers(1, 600),
    size=st.sampled_from([16, 72, 128, 256]),
    mask=st.sampled_from(["", "padding", "causal"]),
    sharpness=st.sampled_from([1, 40]),
)
def test_attention_in_int8_gives_what_the_vector_kernel_gives(tiles, queries, keys, size, mask, sharpness):
    query, (key, value) = sharpness * torch.randn(2, 4, queries, size), torch.randn(2, 2, 2, keys, size) + 3
    keep = torch.rand(2, keys) > 0.3 if mask == "padding" else None
    operands = query.to(BF16), key.to(BF16), value.to(BF16), keep, -(size**-0.5), mask == "causal"
    assert error(flash_attention(*operands, True, True), flash_attention(*operands, False, True)) < 0.004


SHAPES = {
    "rows": st.sampled_from([1, 5, 17, 32, 77, 300]),
    "columns": st.one_of(st.integers(1, 100), st.sampled_from([512, 600, 1100])),
    "depth": st.one_of(st.integers(16, 100), st.sampled_from([768, 800, 1700])),
    "flags": st.tuples(st.booleans(), st.booleans()),
    "count": st.sampled_from([1, 2, 5]),
}


@seeded(30)
@given(**SHAPES)
def test_linear(tiles, threads, rows, columns, depth, flags, count):
    threads(count)
    x, weight = (torch.full((n, depth + 5), torch.nan, dtype=BF16)[:, 2:-3].normal_() for n in (rows, columns))
    bias = torch.randn(columns).to(BF16) if flags[0] else None
    exact = F.linear(x.double(), weight.div_(depth**0.5).double(), bias.double() if flags[0] else None)
    exact = F.gelu(exact, approximate="tanh") if flags[1] else exact
    assert error(cpp_linear(x, weight, bias, flags[1], True), exact) <= max(1e-5, 1.01 * error(exact.to(BF16), exact))


def test_a_linear_with_more_rows_than_one_task_keeps(tiles):
    x, weight = torch.randn(4500, 800).to(BF16), torch.randn(40, 800).to(BF16)
    assert error(cpp_linear(x, weight, None, False, True), x.double() @ weight.double().T) < 0.002


@seeded(20)
@given(**SHAPES, dtype=st.sampled_from([BF16, torch.float32]))
def test_int8_gives_what_the_vector_kernel_gives(tiles, threads, rows, columns, depth, flags, count, dtype):
    threads(count)
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((rows, depth), (columns, depth), (columns,)))
    group = group_for(depth, flags[0])
    operands = *cpu_quantize(x, [], 0.0, False, group, torch.int8), weight, bias, flags[1], group
    assert error(cpu_int8_linear(*operands, "amx_int8"), cpu_int8_linear(*operands, "cpp_int8")) < 1e-3


def test_qwen_image_with_padded_prompts(tiles):
    original, inputs = qwen.tiny(dtype=BF16), qwen.inputs(dtype=BF16, valid=[3, 9])
    kernels = {"attention": "amx_flash", "gelu_mlp": "amx_gemm", "linear": "amx_gemm"}
    model = rewriter.optimize(copy.deepcopy(original), backend="eager", kernels=kernels, strict=True)
    assert error(model(**inputs)[0], original(**inputs)[0]) < 0.02
    assert {site.kernel for site in rewriter.report(model).matches if site.op in kernels} == set(kernels.values())


def test_it_is_a_kernel_for_eight_bits(tiles):
    original, x = Stack(width=64), torch.randn(40, 64)
    options = {"precision": "int8", "kernels": {"quantized_linear": "amx_int8"}}
    model = rewriter.optimize(copy.deepcopy(original), backend="eager", strict=True, **options)
    assert error(model(x), original(x)) < 0.01
    assert {linear.kernel for linear in rewriter.report(model).precision} == {"amx_int8"}


@pytest.mark.parametrize(
    ("has", "capability", "is_allowed", "reason"),
    [
        (False, "avx512", True, "has no AMX"),
        (True, "avx2", True, "held to instructions"),
        (True, "avx512", False, "operating system"),
        (True, "avx512", True, "could not build.*-mamx-tile"),
    ],
)
def test_each_lack_is_a_reason(monkeypatch, tmp_path, has, capability, is_allowed, reason):
    (old := tmp_path / "old c++").write_text(
        '#!/bin/sh\n[ "$1" = --version ] || { echo "error: no -mamx-tile" >&2; exit 1; }'
    )
    old.chmod(0o755)
    monkeypatch.setenv("CXX", str(old))
    monkeypatch.setenv("REWRITER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(amx, "cpu_has_amx", lambda: has)
    monkeypatch.setattr(amx, "allow_amx", lambda: is_allowed)
    monkeypatch.setattr(toolchain, "instruction_set", lambda: capability)
    with pytest.warns(rewriter.RewriteWarning, match=f"amx_gemm was asked for, but .*{reason}"):
        rewrite(F.linear, *torch.randn(2, 8, 8).to(BF16), kernels={"linear": "amx_gemm"}, strict=False)


@pytest.mark.skipif(not shutil.which("objdump"), reason="needs binutils")
def test_the_real_build_holds_the_tile_instructions():
    code = subprocess.run(
        ["objdump", "-d", toolchain.build(amx.FLAGS, BF16, "amx")], capture_output=True, text=True
    ).stdout
    assert all(f"{name} %tmm6,%tmm4,%tmm0" in code for name in ("tdpbf16ps", "tdpbssd")) and "ldtilecfg" in code
