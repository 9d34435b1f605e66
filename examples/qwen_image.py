"""Optimizes diffusers' Qwen-Image at its real width, and prints the matches, the error and the speed-up.

The weights are random and there is one block, so that it needs no download and runs on a laptop.
"""

import argparse
import copy
import time

import torch
from diffusers import QwenImageTransformer2DModel

import rewriter

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--side", type=int, default=32, help="image tokens along a side; 64 is 1024x1024 pixels")
side = parser.parse_args().side

torch.manual_seed(0)
torch.set_grad_enabled(False)
model = QwenImageTransformer2DModel(num_layers=1).bfloat16().eval()
image, text, timestep = torch.randn(1, side * side, 64), torch.randn(1, 77, 3584), torch.tensor([0.5])


def step(model: QwenImageTransformer2DModel) -> tuple[torch.Tensor, float]:
    inputs = [x.bfloat16().to(model.dtype) for x in (image, text, timestep)]
    start = time.perf_counter()
    out = model(inputs[0], inputs[1], timestep=inputs[2], img_shapes=[[(1, side, side)]]).sample
    return out, time.perf_counter() - start


print("Running the original model...", flush=True)
exact, _ = step(copy.deepcopy(model).float())
eager = [step(model) for _ in range(2)]

print("Compiling...", flush=True)
rewriter.optimize(model)
optimized = [step(model) for _ in range(3)]

print(rewriter.report(model), end="\n\n")
best = {}
for name, runs in [("eager", eager), ("rewriter", optimized)]:
    out, best[name] = min(runs, key=lambda run: run[1])
    print(f"{name:>8}: {best[name]:.2f} s a step, error against fp32 {(out - exact).norm() / exact.norm():.2e}")
print(f"speed-up: {best['eager'] / best['rewriter']:.2f} times")
