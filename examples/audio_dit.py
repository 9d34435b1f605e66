"""An audio flow-matching DiT in the shape of MiDashengLM-Gen's, with random weights, and its sampler.

Each call sees 11 tokens: one for time plus condition, 5 of history and 5 noisy ones.
"""

import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import rewriter

PATCH, LATENT = 5, 768


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return (x * angles.cos() + torch.stack([-b, a], -1).flatten(-2) * angles.sin()).type_as(x)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (
            f(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(rotate(q, angles), rotate(k, angles), v)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class AudioDiT(nn.Module):
    def __init__(self, width: int = 2048, depth: int = 16, heads: int = 8) -> None:
        super().__init__()
        self.width = width
        self.time = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))
        self.embed, self.norm, self.head = nn.Linear(LATENT, width), nn.RMSNorm(width, 1e-6), nn.Linear(width, LATENT)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.frequencies = 1e4 ** -torch.arange(0, 1, 2 * heads / width).repeat_interleave(2)

    def forward(self, noisy: Tensor, t: Tensor, history: Tensor, condition: Tensor) -> Tensor:
        phases = 1000 * t[:, None] * 1e4 ** -torch.linspace(0, 1, 128, device=t.device)
        first = self.time(torch.cat([phases.sin(), phases.cos()], -1).type_as(noisy)) + condition
        x = torch.cat([first[:, None], self.embed(torch.cat([history, noisy], 1))], 1)
        angles = torch.outer(torch.arange(x.size(1)), self.frequencies).to(x.device)
        for block in self.blocks:
            x = block(x, angles)
        return self.head(self.norm(x[:, -PATCH:]))


@torch.no_grad()
def sample(model: AudioDiT, steps: int = 10, guidance: float = 2.0, seed: int = 0) -> Tensor:
    """Euler steps, with the conditional and unconditional passes in one batch."""
    generator, weight = torch.Generator().manual_seed(seed), model.head.weight
    x, history = torch.randn(2, 1, PATCH, LATENT, generator=generator).to(weight)
    condition = torch.randn(1, model.width, generator=generator).to(weight)
    conditions = torch.cat([condition, torch.zeros_like(condition)])
    for step in range(steps):
        t = torch.full((2,), step / steps, device=x.device)
        guided, free = model(x.repeat(2, 1, 1), t, history.repeat(2, 1, 1), conditions).chunk(2)
        x = x + (free + guidance * (guided - free)) / steps
    return x


if __name__ == "__main__":
    torch.manual_seed(0)
    dit = AudioDiT().eval()
    expected = sample(dit)
    sample(rewriter.optimize(dit))
    start = time.perf_counter()
    actual = sample(dit)
    print(rewriter.report(dit))
    print(f"\n{time.perf_counter() - start:.2f} s a sample, error {(actual - expected).norm() / expected.norm():.1e}")
