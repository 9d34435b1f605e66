import pytest
import torch
from helpers import Function, Spy, assert_matches, assert_refuses
from torch.nn.functional import scaled_dot_product_attention as sdpa

import rewriter

TOKENS = 40


def operands(key_heads=4, dtype=torch.float32):
    return [torch.randn(2, heads, TOKENS, 16).to(dtype) for heads in (4, key_heads, key_heads)]


def repeat_heads(x):
    batch, heads, tokens, size = x.shape
    return x[:, :, None].expand(batch, heads, 2, tokens, size).reshape(batch, heads * 2, tokens, size)


@pytest.mark.parametrize("options", [{}, {"scale": 1.0}, {"scale": 0.3}, {"scale": -0.3}, {"is_causal": True}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scale_and_causal(options, dtype):
    assert_matches("attention", lambda q, k, v: sdpa(q, k, v, **options), *operands(dtype=dtype))


def test_layout_changes_are_part_of_the_op():
    def tokens_first(q, k, v):
        return (
            sdpa(q.transpose(1, 2), k.permute(0, 2, 1, 3), v.transpose(-2, -3)).transpose(1, 2).reshape(2, TOKENS, -1)
        )

    assert_matches("attention", tokens_first, *(x.transpose(1, 2).contiguous() for x in operands()))


def test_the_result_keeps_the_strides_that_a_view_needs():
    assert_matches("attention", lambda q, k, v: sdpa(q, k, v).view(8, TOKENS, 16), *operands())


def padding():
    return (torch.arange(TOKENS) < torch.tensor([[3], [31]]))[:, None, None]


MASKS = {
    "padding": padding,
    "holes": lambda: torch.rand(TOKENS) > 0.5,
    "per query": lambda: torch.rand(TOKENS, TOKENS) > 0.5,
    "per head": lambda: torch.rand(4, 1, TOKENS) > 0.5,
    "queries only": lambda: torch.rand(TOKENS, 1) > 0.5,
    "a sample with no keys": lambda: padding() & torch.tensor([False, True]).view(2, 1, 1, 1),
    "minus infinity": lambda: torch.where(padding(), 0, -torch.inf),
    "minus 10000": lambda: torch.where(padding(), 0, -10000.0),
    "bias": lambda: torch.randn(1, 4, TOKENS, TOKENS),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks(name):
    mask = MASKS[name]()
    assert_matches("attention", sdpa, *operands(), mask.expand(1, -1) if mask.dim() == 1 else mask)


GROUPED = {
    "flag": lambda q, k, v: sdpa(q, k, v, enable_gqa=True),
    "expand": lambda q, k, v: sdpa(q, repeat_heads(k), repeat_heads(v)),
    "repeat_interleave": lambda q, k, v: sdpa(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, dim=-3)),
}


@pytest.mark.parametrize("name", GROUPED)
def test_grouped_heads_are_not_copied(name):
    spy = Spy()
    assert_matches("attention", GROUPED[name], *operands(key_heads=2), backend=spy)
    assert not spy.operators & {"aten.expand", "aten.repeat_interleave"}


OTHER_FORMS = {
    "tiled heads": lambda q, k, v: sdpa(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1)),
    "tiled by expand": lambda q, k, v: sdpa(q, k[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2), repeat_heads(v)),
    "one key head": lambda q, k, v: sdpa(q, k[:, :1], v[:, :1]),
    "shared keys": lambda q, k, v: sdpa(q[:, :2], k[:1], v[:1]),
    "narrow values": lambda q, k, v: sdpa(q[:, :2], k, v[..., :8]),
    "rank 3": lambda q, k, v: sdpa(q[:, 0], k[:, 0], v[:, 0]),
    "one query": lambda q, k, v: sdpa(q[:, :2, :1], k, v),
}


@pytest.mark.parametrize("name", OTHER_FORMS)
def test_other_forms_keep_their_meaning(name):
    assert_matches("attention", OTHER_FORMS[name], *operands(key_heads=2))


def test_one_query_head_over_several_key_heads():
    assert_refuses("attention", "one query head", lambda q, k, v: sdpa(q[:, :1], k, v), *operands())


def test_dropout():
    report = rewriter.find_matches(Function(lambda *qkv: sdpa(*qkv, dropout_p=0.5)), operands())
    assert not report.counts
    assert [miss.reason for miss in report.near_misses] == ["it has a dropout of 0.5, which is random"]


def test_attention_runs_once():
    spy = Spy()
    assert_matches("attention", lambda *qkv: sdpa(*qkv).transpose(1, 2), *operands(), backend=spy)
    assert sum("attention" in str(node.target) for node in spy.nodes) == 1
