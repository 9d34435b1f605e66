"""A kernel of your own for a built-in op. A real one would call a library such as SageAttention."""

import torch
from torch import Tensor

import rewriter
from rewriter import ops
from rewriter.extend import Kernel, require


@torch.library.custom_op("acme::attention", mutates_args=())
def acme_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    return (query @ key.mT * scale).softmax(-1) @ value  # call your library here


@acme_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    return query.new_empty(*query.shape[:-1], value.size(-1))


def check(query, key, mask, causal, **_):
    require(mask is None and not causal, "it takes no mask")
    require(query.dim() == 4 and query.shape == key.shape, "it takes self-attention on tensors of rank 4")


def run(query, key, value, scale, heads_first, **_):
    def swapped(x):
        return x if heads_first else x.transpose(1, 2)

    scale = int(query.size(-1)) ** -0.5 if scale is None else scale
    return swapped(acme_attention(swapped(query), swapped(key), swapped(value), scale))


ACME = Kernel("acme", ops.attention, run, check)


class SelfAttention(torch.nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)


if __name__ == "__main__":
    model = rewriter.optimize(SelfAttention(), kernels={"attention": ACME})
    with torch.no_grad():
        model(torch.randn(2, 4, 16, 32))
    print(rewriter.report(model))
