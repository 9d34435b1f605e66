"""Modulation and gates that are applied to slices of the tokens, and joined."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, assert_matches, newer_dynamo, rewrite
from torch.testing import assert_close

import rewriter

CUTS = {
    "slices": lambda x: [x[:, :5], x[:, 5:]],
    "from the end": lambda x: [x[:, :-2], x[:, -2:]],
    "split": lambda x: x.split([2, 3, 4], 1),
}
WRONG_CUTS = {
    "swapped": lambda x: [x[:, 5:], x[:, :5]],
    "overlapping": lambda x: [x[:, :5], x[:, 4:8]],
    "strided": lambda x: [x[:, ::2], x[:, 1::2]],
    "of two tensors": lambda x: [x[:, :5], x.sin()[:, 5:]],
}


def operands(dtype=torch.float32):
    return [torch.randn(shape).to(dtype) for shape in ((2, 9, 16), (3, 2, 1, 16), (3, 2, 1, 16))]


def modulated(cut, ones=(1, 1, 1)):
    def function(x, scale, shift):
        parts = enumerate(cut(F.layer_norm(x, [16])))
        return torch.cat([torch.addcmul(shift[i], part, ones[i] + scale[i]) for i, part in parts], 1)

    return function


def gated(cut):
    return lambda x, gate, _: x + torch.cat([part * gate[i] for i, part in enumerate(cut(x.cos()))], 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize(
    ("op", "make"), [pytest.param("modulated_norm", modulated, marks=newer_dynamo), ("gated_residual", gated)]
)
def test_they_are_one_site(op, make, cut, dtype):
    assert_matches(op, make(CUTS[cut]), *operands(dtype))


@pytest.mark.parametrize("cut", WRONG_CUTS)
@pytest.mark.parametrize("make", [modulated, gated])
def test_parts_that_are_not_the_whole_in_order(make, cut):
    assert not rewrite(make(WRONG_CUTS[cut]), *operands()).counts


def test_parts_that_are_made_in_different_ways():
    assert not rewrite(modulated(CUTS["slices"], ones=(1, 2)), *operands()).counts


def test_a_write_between_the_parts():
    def function(x, gate, _):
        y = x.cos()
        first = y[:, :5] * gate[0]
        y.mul_(2)
        return x + torch.cat([first, y[:, 5:] * gate[1]], 1)

    assert not rewrite(function, *operands()).counts


def test_the_cut_may_move():
    def function(x, scale, shift, n):
        return modulated(lambda x: [x[:, :n], x[:, n:]])(x, scale, shift)

    model, given = rewriter.optimize(Function(function), backend="eager", check=False, strict=True), operands()
    for n in (5, 3, 7, -2, 0, 1, 9, 20):
        assert_close(model(*given, n), function(*given, n))
        assert n not in (3, 7) or len(rewriter.report(model).compiles) == 1


@newer_dynamo
def test_a_cut_that_is_read_from_a_tensor():
    def function(x, gate, _, n):
        return x + torch.cat([x[:, :n] * gate[0], x[:, n:] * gate[1]], 1)

    model, given = rewriter.optimize(Function(function), backend="eager", check=False), operands()
    for n in map(torch.tensor, (3, -2)):
        assert_close(model(*given, n), function(*given, n))
