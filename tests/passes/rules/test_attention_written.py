import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, assert_matches, assert_refuses, rewrite

import rewriter


def operands(dtype=torch.float32):
    keep = torch.rand(6, 1, 6, 6) > 0.4
    keep[..., 0] = True
    return *torch.randn(3, 6, 6, 6, 8).to(dtype), keep, torch.randn(6, 6, 6).to(dtype)


def attend(logits, softmax=lambda s: s.softmax(-1)):
    return lambda q, k, v, keep, bias: softmax(logits(q @ k.transpose(-2, -1), keep, bias)) @ v


def grouped(q, k, v, keep, bias):
    k, v = (x[:, :2, None].expand(6, 2, 3, 6, 8).reshape(6, 6, 6, 8) for x in (k, v))
    return torch.matmul((torch.matmul(q, k.transpose(2, 3)) * 0.3).softmax(-1), v)


def einsums(first, second):
    return lambda q, k, v, keep, bias: torch.einsum(second, (torch.einsum(first, q, k) * 0.3 + bias).softmax(-1), v)


LOWEST = torch.finfo(torch.float32).min
SPELLINGS = {
    "padding with a finite fill": attend(lambda s, keep, bias: s.masked_fill(~keep[..., :1, :], -5)),
    "no scale": attend(lambda s, keep, bias: s),
    "divided": attend(lambda s, keep, bias: s / math.sqrt(8)),
    "tensor scale": attend(lambda s, keep, bias: s / torch.full([], 8**0.5)),
    "on the query": lambda q, k, v, keep, bias: ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v,
    "on both": lambda q, k, v, keep, bias: ((q * 0.5) @ (k * 0.6).permute(0, 1, 3, 2)).softmax(3) @ v,
    "bias": attend(lambda s, keep, bias: bias + s * 0.3),
    "bias, then scale": attend(lambda s, keep, bias: (s + bias) * 0.3),
    "bias in place": attend(lambda s, keep, bias: s.mul_(0.3).add_(bias)),
    "masked": attend(lambda s, keep, bias: (s * 0.3 + bias).masked_fill(~keep, -math.inf)),
    "masked in place": attend(lambda s, keep, bias: s.masked_fill_(keep == 0, -math.inf) * 0.3),
    "where": attend(lambda s, keep, bias: torch.where(keep, s * 0.3, LOWEST)),
    "empty rows": attend(lambda s, keep, bias: (s * 0.3 + bias).masked_fill(keep[..., 1:2] | ~keep, LOWEST)),
    "fp32 softmax": attend(lambda s, keep, bias: s * 0.3, lambda s: s.softmax(-1, dtype=torch.float32).to(s.dtype)),
    "two masks": attend(lambda s, keep, bias: s.masked_fill(~keep, LOWEST).masked_fill(keep.mT, LOWEST)),
    "a bias that masks too": attend(
        lambda s, keep, bias: (s + torch.full_like(bias, -math.inf).triu(1)).masked_fill(keep, LOWEST)
    ),
    "shifted": attend(lambda s, keep, bias: s - s.amax(-1, keepdim=True).detach()),
    "grouped": grouped,
    "bmm": lambda q, k, v, keep, bias: torch.bmm(torch.bmm(q[0], k[0].transpose(1, 2)).softmax(-1), v[0]),
    "baddbmm": lambda q, k, v, keep, bias: torch.baddbmm(bias, q[0], k[0].mT, beta=0.5, alpha=0.3).softmax(-1) @ v[0],
    "einsum": einsums("b h i d, b h j d -> b h i j", "bhij,bhjd->bhid"),
    "einsum, tokens first": einsums("bqhd,bkhd->bhqk", "bhqk,bkhd->bqhd"),
    "einsum with dots": einsums("...id,...jd->...ij", "...ij,...jd->...id"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    assert_matches("attention", SPELLINGS[name], *operands())


@pytest.mark.parametrize("name", ["bias", "fp32 softmax", "masked"])
def test_bfloat16(name):
    assert_matches("attention", SPELLINGS[name], *operands(torch.bfloat16))


LOOK_ALIKES = {
    "over the queries": ("over axis 2", attend(lambda s, keep, bias: s, lambda s: s.softmax(-2))),
    "small fill": ("set to -5", attend(lambda s, keep, bias: s.masked_fill(keep, -5))),
    "finite fill": ("could lie below", attend(lambda s, keep, bias: s.masked_fill(keep, -1e9))),
    "soft cap": (None, attend(lambda s, keep, bias: s.tanh())),
    "scaled by a tensor": (None, attend(lambda s, keep, bias: s * bias)),
    "enlarging bias": ("larger shape", lambda q, k, v, keep, bias: (q[:1] @ k[:1].mT + keep).softmax(-1) @ v[:1]),
    "weights returned": ("also returned", lambda q, k, v, keep, bias: ((w := (q @ k.mT).softmax(-1)) @ v, w)),
    "summed over the queries": (None, einsums("bhid,bhjd->bhij", "bhij,bhid->bhjd")),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes(name):
    assert_refuses("attention", *LOOK_ALIKES[name], *operands())


KEEP = torch.arange(8) < 6
MASKS = {"padding": KEEP[None], "no key": torch.zeros(1, 8).bool(), "causal": torch.ones(8, 8).tril(-1).bool()}


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("fill", [-1e4, -1e9, LOWEST, -math.inf])
@pytest.mark.parametrize("mask", MASKS)
def test_scores_below_the_fill_and_rows_with_no_key(mask, fill, with_bias):
    def function(q, k, v, keep, bias):
        return (q @ k.mT + bias if with_bias else q @ k.mT).masked_fill(~keep, fill).softmax(-1) @ v

    model = rewriter.optimize(Function(function), backend="eager", check=False, strict=True)
    q, k, v, bias = torch.rand(1, 2, 8, 16), -torch.rand(1, 2, 8, 16), torch.randn(1, 2, 8, 16), torch.randn(8, 8)
    for arguments in ((q * size, k * size, v, MASKS[mask], bias) for size in (1, 1e6)):
        torch.testing.assert_close(model(*arguments), function(*arguments), equal_nan=True)
    assert bool(rewriter.report(model).counts) == (mask != "causal" or fill <= LOWEST)


def test_a_bias_that_leaves_a_row_no_key():
    function, (q, k, v, keep, bias) = SPELLINGS["bias"], operands()
    bias[..., 2, :] = -math.inf
    model = rewriter.optimize(Function(function), backend="eager", check=False, strict=True)
    torch.testing.assert_close(model(q, k, v, keep, bias), function(q, k, v, keep, bias), equal_nan=True)
    assert rewriter.report(model).counts == {"attention": 1}


def folded(q, k, v, mask, alibi=None, back=False):
    scores = torch.bmm(q * 0.3, k.transpose(1, 2)) if alibi is None else alibi.baddbmm(q, k.mT, beta=0.5, alpha=0.3)
    scores = scores.view(2, 3, 4, -1) + mask
    weights = F.softmax(scores.view(6, 4, -1) if back else scores, -1, dtype=torch.float32).to(q.dtype)
    return torch.bmm(weights.view(6, 4, -1), v)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("alibi", [None, (6, 1, 4), (1, 4, 4)])
@pytest.mark.parametrize("back", [False, True])
def test_batch_and_heads_in_one_axis(back, alibi, dtype):
    shapes = [(6, 4, 8)] * 3 + [(2, 1, 4, 4)] + ([alibi] if alibi else [])
    assert_matches("attention", lambda *x: folded(*x, back=back), *(torch.randn(shape).to(dtype) for shape in shapes))


@pytest.mark.parametrize(
    "weights",
    [
        lambda scores: scores.view(2, 3, 2, 8).softmax(-1),
        lambda scores: scores.view(2, 3, 4, 4).softmax(1),
        lambda scores: scores.view(2, 3, 4, 4).transpose(2, 3).softmax(-1),
    ],
)
def test_scores_that_are_regrouped_otherwise(weights):
    def function(q, k, v):
        return torch.bmm(weights(torch.bmm(q, k.mT)).reshape(6, 4, 4), v)

    assert not rewrite(function, *torch.randn(3, 6, 4, 8).clone().unbind()).counts
