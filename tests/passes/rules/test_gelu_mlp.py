import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, assert_refuses, rewrite


def gelu(x):
    return F.gelu(x, approximate="tanh")


def written(x, cubic=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x**3)))


def mlp(activation):
    return lambda x, up, up_bias, down, down_bias: F.linear(activation(F.linear(x, up, up_bias)), down, down_bias)


def operands(dtype=torch.float32, width=8):
    shapes = [(2, 5, width), (3 * width, width), (3 * width,), (width + 1, 3 * width), (width + 1,)]
    return [(torch.randn(shape) / shape[-1] ** (0.5 * (len(shape) == 2))).to(dtype) for shape in shapes]


ACTIVATIONS = {
    "plain": gelu,
    "idle dropout": lambda x: F.dropout(gelu(x), 0.5, training=False),
    "written": written,
    "factored": lambda x: x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))),
    "by sigmoid": lambda x: x * torch.sigmoid(torch.tensor(8 / math.pi).sqrt() * (x + 0.044715 * x * x.square())),
    "upcast": lambda x: gelu(x.float()).to(x.dtype),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_spellings(name, dtype):
    assert_matches("gelu_mlp", mlp(ACTIVATIONS[name]), *operands(dtype, width=136))


LAYERS = {
    "matmul": lambda x, weight, bias: bias + x @ weight.T,
    "bias apart": lambda x, weight, bias: F.linear(x, weight) + bias,
    "addmm": lambda x, weight, bias: torch.addmm(bias, x.view(-1, x.size(-1)), weight.t()).view(2, 5, -1),
    "adapter": lambda x, weight, bias: (
        F.linear(x, weight, bias) + F.linear(F.linear(x, weight[:2]), weight[:, :2]) * 0.5
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_other_linears(name):
    layer = LAYERS[name]
    assert_matches("gelu_mlp", lambda x, *rest: layer(gelu(layer(x, *rest[:2])), *rest[2:]), *operands())


def test_without_biases():
    x, up, _, down, _ = operands()
    assert_matches("gelu_mlp", mlp(gelu), x, up, None, down, None)


LOOK_ALIKES = {
    "erf": ("erf form", F.gelu),
    "quick": ("close to tanh GELU", lambda x: x * torch.sigmoid(1.702 * x)),
    "constant": ("close to tanh GELU", lambda x: written(x, 0.0448)),
    "clamped": (None, lambda x: written(x.clamp(-20, 20))),
    "silu": (None, F.silu),
    "scaled": (None, lambda x: gelu(x) * 2),
    "rounded": ("rounded to float16", lambda x: gelu(x).half().float()),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes(name):
    reason, activation = LOOK_ALIKES[name]
    assert_refuses("gelu_mlp", reason, mlp(activation), *operands())


@pytest.mark.parametrize("activation", [F.gelu, F.silu, lambda x: written(x, 0.0448)])
def test_another_activation_between_adapters(activation):
    layer = LAYERS["adapter"]
    assert_refuses("gelu_mlp", None, lambda x, *rest: layer(activation(layer(x, *rest[:2])), *rest[2:]), *operands())


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


@pytest.mark.parametrize(
    ("equation", "is_a_linear"),
    [("bti,oi->bto", True), ("...i,io->...o", True), ("bti,ti->bti", False), ("bti,ot->boi", False)],
)
def test_linears_as_einsum(equation, is_a_linear):
    def mlp(x, up, bias, down):
        return torch.einsum(equation, tanh_gelu(torch.einsum(equation, x, up) + bias), down)

    report = rewrite(mlp, torch.randn(8, 8, 8), torch.randn(8, 8), torch.randn(8), torch.randn(8, 8))
    assert report.counts == ({"gelu_mlp": 1} if is_a_linear else {})


@pytest.mark.parametrize(
    ("after", "is_an_mlp"),
    [
        (lambda x, hidden, down: F.linear(torch.cat([x, hidden], -1), down), True),
        (lambda x, hidden, down: torch.cat([x, hidden], -1), False),
        (lambda x, hidden, down: F.linear(torch.cat([x, hidden], 1), down[:, :8]), False),
    ],
)
def test_a_second_linear_that_is_shared_with_attention(after, is_an_mlp):
    def block(x, up, down):
        return after(x, tanh_gelu(F.linear(x, up)), down)

    report = rewrite(block, torch.randn(2, 5, 8), torch.randn(8, 8), torch.randn(8, 16))
    assert report.counts == ({"gelu_mlp": 1} if is_an_mlp else {})


PARTS = {
    "split": lambda y: y.split([8, 16], -1),
    "slices": lambda y: (y[..., :8], y[..., 8:].contiguous()),
    "thirds": lambda y: (y.chunk(3, -1)[0], y.unflatten(-1, (3, 8))[:, :, 1:].flatten(2)),
}


@pytest.mark.parametrize("name", PARTS)
@pytest.mark.parametrize("is_joined", [False, True])
def test_a_slice_of_a_shared_linear(name, is_joined):
    def block(x, up, bias, down, _):
        other, hidden = PARTS[name](LAYERS["matmul" if is_joined else "adapter"](x, up, bias))
        if is_joined:
            return F.linear(torch.cat([other.sin(), gelu(hidden)], -1), down)
        return F.linear(gelu(hidden), down[:, 8:]) + other.sum()

    assert_matches("gelu_mlp", block, *operands())


@pytest.mark.parametrize(
    ("reason", "between"),
    [
        ("erf form", lambda x, y: F.gelu(y[..., :8])),
        (None, lambda x, y: gelu(y[..., :8]) * y[..., 8:16]),
        (None, lambda x, y: gelu(y.sin()[..., :8])),
        (None, lambda x, y: F.silu(y[..., :8])),
    ],
)
def test_other_slices(reason, between):
    def block(x, up, bias, down, _):
        return F.linear(between(x, F.linear(x, up, bias)), down[:, :8])

    assert_refuses("gelu_mlp", reason, block, *operands())
