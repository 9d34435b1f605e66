"""Small transformers whose blocks can be given other code."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 24


class Block(nn.Module):
    def __init__(self, heads=2, key_heads=None, mix=None, causal=False):
        super().__init__()
        self.heads, self.key_heads, self.mix, self.causal = heads, key_heads or heads, mix, causal
        self.is_grouped = self.heads != self.key_heads
        self.norm = nn.RMSNorm(WIDTH)
        self.q, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.k, self.v = (nn.Linear(WIDTH, WIDTH // heads * self.key_heads) for _ in range(2))
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU("tanh"), nn.Linear(2 * WIDTH, WIDTH))
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)

    def attend(self, x, context, mask=None):
        q = self.q(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        k, v = (f(context).unflatten(-1, (self.key_heads, -1)).transpose(1, 2) for f in (self.k, self.v))
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal, enable_gqa=self.is_grouped)
        return self.out(y.transpose(1, 2).flatten(2))

    def forward(self, x, context=None, mask=None):
        normed = self.norm(x)
        x = x + self.attend(normed, normed if context is None else context, mask)
        return x + self.mlp(self.mix(self, x) if self.mix else x)


class Model(nn.Module):
    def __init__(self, block=Block, depth=3, **options):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(block(**options) for _ in range(depth))
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, x, *rest, residual=None):
        for block in self.blocks:
            x = block(x, *rest)
            if residual is not None:
                x = x + residual
        return self.head(x)


def tokens(count=11, batch=2, seed=0):
    return torch.randn(batch, count, WIDTH, generator=torch.Generator().manual_seed(seed))
