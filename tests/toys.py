"""A small stack of blocks that compiles in a moment."""

import torch
from torch import nn

COUNTS = {"rms_norm": 4, "gelu_mlp": 3}


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


class Block(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.norm = Norm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU("tanh"), nn.Linear(2 * width, width))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Stack(nn.Module):
    def __init__(self, depth=3, block=Block, width=16):
        super().__init__()
        self.blocks = nn.ModuleList(block(width) for _ in range(depth))
        self.final = Norm(width)
        self.head = nn.Linear(width, 4)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(self.final(x))
