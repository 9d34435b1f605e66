"""Flex attention, other libraries' quantized linears, and the tiles and caches of a video VAE."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, newer_dynamo, rewrite
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close

import rewriter


def window(batch, head, query, key):
    return (query - key).abs() < 3


FLEX = {
    "plain": lambda q, bias: flex_attention(q, q, q),
    "scores": lambda q, bias: flex_attention(q, q, q, lambda score, b, h, i, j: score + bias[i, j]),
    "mask": lambda q, bias: flex_attention(q, q, q, block_mask=create_block_mask(window, 1, 1, 8, 8, "cpu")),
    "mask from a tensor": lambda q, bias: flex_attention(
        q, q, q, block_mask=create_block_mask(lambda b, h, i, j: (bias[i, j] > 0) | (i == j), 1, 1, 8, 8, "cpu")
    ),
}


@newer_dynamo
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("form", "dtype"), [*((x, torch.float32) for x in FLEX), ("plain", torch.bfloat16)])
def test_the_sites_around_flex_attention(form, dtype):
    def block(x, bias):
        y = FLEX[form](F.rms_norm(x, [16]), bias)
        return F.silu(y) * x

    def with_other_values(model):
        assert_close(model(x, -bias), block(x, -bias), atol=0.02, rtol=0.02)

    x, bias = torch.randn(1, 2, 8, 16, dtype=dtype), torch.randn(8, 8)
    report = rewrite(block, x, bias, check=True, after=with_other_values)
    assert (report.counts, report.fallbacks) == ({"rms_norm": 1, "swiglu": 1}, [])


@torch.library.custom_op("other_library::product", mutates_args=())
def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight.to(x.dtype).t() / 8


product.register_fake(lambda x, weight: x.new_empty(*x.shape[:-1], weight.size(0)))


@pytest.mark.parametrize(
    ("dtype", "counts"), [(torch.int8, {"gelu_mlp": 1}), (torch.uint8, {"gelu_mlp": 1}), (torch.float32, {})]
)
def test_an_mlp_of_another_librarys_quantized_linears(dtype, counts):
    def mlp(x, up, down, bias):
        hidden = product(x.reshape(-1, 8), up).reshape(2, 3, 16) + bias
        return product(F.gelu(hidden, approximate="tanh"), down)

    up, down = torch.randint(8, (16, 8)).to(dtype), torch.randint(8, (8, 16)).to(dtype)
    assert rewrite(mlp, torch.randn(2, 3, 8), up, down, torch.randn(16)).counts == counts


def compiles(model):
    return len(rewriter.report(model).compiles)


def test_a_trace_holds_whatever_the_items_of_a_list_that_it_does_not_read():
    def layer(x, cache):
        y = F.rms_norm(x, [8]) + cache[1]
        cache[0], cache[1], cache[3] = cache[3], y, cache[0]
        return y

    model, x = rewriter.optimize(Function(layer), backend="eager", strict=True), torch.randn(4, 8)
    for other in (None, torch.randn(1), "text", torch.randn(2, 3), [1]):
        ours, theirs = ([other, torch.ones(8), other, x.clone()] for _ in range(2))
        assert_close(model(x, ours), layer(x, theirs))
        assert_close(ours[:2], theirs[:2])
        assert ours[2] is other and ours[3] is other
    assert compiles(model) == 1


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        return self.conv(F.normalize(x, dim=1) * 2.0)


def test_a_sliver_of_a_tile_costs_no_compile():
    plain = Convolution()
    model = rewriter.optimize(copy.deepcopy(plain), backend="eager", max_compiles=1, strict=True)
    for size in [(8, 8), (8, 1), (5, 2), (1, 8), (1, 1)]:
        assert_close(model(x := torch.randn(1, 4, *size)), plain(x))
    report = rewriter.report(model)
    assert (compiles(model), report.as_written, [x.kind for x in report.fallbacks]) == (1, [], ["no gain"])


def test_a_long_row_is_no_sliver():
    model = rewriter.optimize(Convolution(), backend="eager", strict=True)
    for size in [(1, 64), (1, 4), (8, 8), (1, 64)]:
        model(torch.randn(1, 4, *size))
    assert (compiles(model), rewriter.report(model).fallbacks) == (2, [])


@pytest.mark.parametrize(
    ("rank", "layout", "graphs"),
    [
        (2, torch.contiguous_format, 1),
        (2, torch.channels_last, 1),
        (3, torch.contiguous_format, 1),
        (3, torch.channels_last_3d, 2),
    ],
)
@newer_dynamo
def test_the_size_from_which_onednn_convolves_costs_a_compile_only_if_it_changes_the_layout(rank, layout, graphs):
    plain = getattr(nn, f"Conv{rank}d")(8, 8, 3, padding=1)
    model = rewriter.optimize(copy.deepcopy(plain), backend="eager", strict=True)
    for side in (4, 64):
        x = torch.randn(1, 8, side, side + 1, *[3] * (rank - 2)).contiguous(memory_format=layout)
        assert_close(model(x), plain(x), check_stride=True)
    assert compiles(model) == graphs


@pytest.mark.slow
def test_inductors_thresholds_cost_no_compile():
    class Pooled(Convolution):
        def forward(self, x):
            return (y := super().forward(x)) - y.sum((2, 3), keepdim=True) / y[0, 0].numel()

    plain = Pooled()
    model = rewriter.optimize(copy.deepcopy(plain), backend="inductor", strict=True)
    for side in (8, 100, 3):
        assert_close(model(x := torch.randn(1, 4, side, side + 2)), plain(x))
    assert compiles(model) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_under_inductor():
    def block(x):
        return FLEX["mask"](F.rms_norm(x, [16]).transpose(1, 2), None).transpose(1, 2) + x

    report = rewrite(block, torch.randn(1, 8, 2, 16), backend="inductor", check=True)
    assert (report.counts, report.fallbacks, report.backend) == ({"rms_norm": 1}, [], "inductor")


@pytest.mark.filterwarnings("ignore::rewriter.RewriteWarning")
def test_a_mask_that_is_made_under_autocast_keeps_its_roundings():
    def block(x):
        with torch.autocast("cpu", torch.bfloat16):
            keep = torch.vmap(lambda rows: (rows @ rows.t())[0] > 1)(x)
        return F.rms_norm(x, [16]) * keep[..., None]

    model = rewriter.optimize(Function(block), backend="eager")
    for first in (5, 1.002):
        x = F.pad(torch.full((2, 3, 1), float(first)), [0, 15])
        assert_close(model(x), block(x))
