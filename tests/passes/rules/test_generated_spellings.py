"""Formulas with a random spelling for each step must match. With one step changed, they must keep their result."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import rewrite
from hypothesis import given
from hypothesis import strategies as st
from seeded import seeded

SPELLINGS = {
    "add": ["({0} + {1})", "({1} + {0})", "torch.add({0}, {1})", "{0}.add({1})", "{0}.clone().add_({1})"],
    "mul": ["({0} * {1})", "({1} * {0})", "torch.mul({0}, {1})", "{0}.multiply({1})", "({0}.float() * {1})"],
    "muladd": ["({0} * {1} + {2})", "torch.addcmul({2}, {0}, {1})", "({2} + {1} * {0})"],
    "square": ["{0}.pow(2)", "({0} ** 2.0)", "torch.square({0})", "({0} * {0})"],
    "mean": [
        "{0}.mean(-1, keepdim=True)",
        "torch.mean({0}, [3], True)",
        "({0}.sum(-1, True) / 8)",
        "{0}.mean(3)[..., None]",
    ],
    "over_root": ["({0} * {1}.rsqrt())", "({0} / torch.sqrt({1}))", "({1} ** -0.5 * {0})", "({0} / {1} ** 0.5)"],
    "low": ["{0}[..., :4]", "{0}.chunk(2, -1)[0]", "{0}.narrow(3, 0, 4)", "{0}.unflatten(-1, (2, 4))[..., 0, :]"],
    "high": ["{0}[..., -4:]", "{0}.split([4, 4], 3)[1]", "{0}.tensor_split(2, -1)[1]", "{0}.roll(4, -1)[..., :4]"],
    "negate": ["(-{0})", "({0} * -1)", "torch.negative({0})"],
    "join": ["torch.cat([{0}, {1}], -1)", "torch.concat(({0}, {1}), dim=3)", "torch.stack([{0}, {1}], -2).flatten(3)"],
    "scores": ["({0} @ {1}.mT)", "torch.matmul({0}, {1}.transpose(2, 3))", "torch.einsum('bhid,bhjd->bhij', {0}, {1})"],
    "softmax": ["{0}.softmax(-1)", "F.softmax({0}, dim=3)", "torch.softmax({0}, -1, dtype=torch.float32)"],
    "tanh": ["{0}.tanh()", "torch.tanh({0})", "(2 * torch.sigmoid(2 * {0}) - 1)"],
}
MUTANTS = {
    "add": ["({0} - {1})", "torch.add({0}, {1}, alpha=2)"],
    "mul": ["({0} * {1} * 2)", "({0} * {1}).half().float()"],
    "muladd": ["({0} * {1} - {2})", "torch.addcmul({2}, {0}, {1}, value=3)"],
    "square": ["{0}.abs()", "({0} * {0}.flip(0)).abs()"],
    "mean": ["{0}.mean(-2, keepdim=True)", "{0}.mean(-1)", "({0}.sum(-1, True) / 9)", "{0}.mean(3)[..., None, :]"],
    "over_root": ["({0} / {1})", "({0} * {1}.sqrt())"],
    "low": ["{0}[..., 1:5]", "{0}[..., ::2]", "{0}.mT[..., :4]"],
    "high": ["{0}[..., 4:].flip(-1)", "{0}[..., 4:].flip(1)"],
    "negate": ["{0}", "({0} * -2)"],
    "join": ["torch.cat([{1}, {0}], -1)", "torch.stack([{0}, {1}], -1).flatten(3)"],
    "scores": ["({0} @ {1})", "torch.einsum('bhid,bhjd->bhji', {0}, {1})", "torch.einsum('bhid,hbjd->bhij', {0}, {1})"],
    "softmax": ["{0}.softmax(-2)", "{0}.log_softmax(-1)"],
    "tanh": ["{0}.sigmoid()", "{0}.clamp(-1, 1).tanh()"],
}
INNER = ("mul", ("add", ("mul", ("mul", ("square", "h"), "h"), "0.044715"), "h"), "math.sqrt(2 / math.pi)")
FORMULAS = {
    "rms_norm": ("mul", ("over_root", "x", ("add", ("mean", ("square", "x")), "0.1")), "a[0, 0, 0]"),
    "modulated_norm": ("muladd", "F.layer_norm(x, (8,))", ("add", "a[:, :1]", "1"), "b"),
    "rope": ("muladd", ("join", ("negate", ("high", "x")), ("low", "x")), "b[0]", ("mul", "x", "a[0]")),
    "attention": ("({0} @ b)", ("softmax", ("add", ("mul", ("scores", "x", "a"), "0.3"), "b[0]"))),
    "gelu_mlp": ("F.linear({0}, b[0, 0])", ("mul", ("mul", "h", "0.5"), ("add", ("tanh", INNER), "1"))),
    "gated_residual": ("muladd", "b", "a[:, :1]", "x"),
}


def steps(formula, path=()):
    if not isinstance(formula, str):
        yield from [path] if formula[0] in SPELLINGS else []
        for index, operand in enumerate(formula[1:]):
            yield from steps(operand, (*path, index))


def spell(formula, draw, mutated, path=()):
    if isinstance(formula, str):
        return formula
    name, *operands = formula
    template = draw(st.sampled_from((MUTANTS if path == mutated else SPELLINGS).get(name, [name])))
    return template.format(*(spell(x, draw, mutated, (*path, index)) for index, x in enumerate(operands)))


def run(text):
    scope = {"torch": torch, "F": F, "math": math}
    exec(f"def function(x, a, b):\n    h = F.linear(x, a[0, 0])\n    return {text}", scope)
    return rewrite(scope["function"], *torch.randn(3, 8, 8, 8, 8))  # equal sizes hide no wrong axis


@pytest.mark.parametrize("op", FORMULAS)
@seeded(12)
@given(data=st.data())
def test_equal_spellings_match(op, data):
    text = spell(FORMULAS[op], data.draw, None)
    assert run(text).counts == {op: 1}, text


@pytest.mark.parametrize("op", FORMULAS)
@seeded(12)
@given(data=st.data())
def test_mutants_keep_their_result(op, data):
    run(spell(FORMULAS[op], data.draw, data.draw(st.sampled_from(list(steps(FORMULAS[op]))))))
