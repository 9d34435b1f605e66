"""Other cases: a recurrence, an audio sampler, a long attention, a VAE, small models, and an empty call."""

import argparse
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import rewriter
from rewriter.benchmark.cases import twin
from rewriter.benchmark.comparison import timed
from rewriter.reports.benchmark import speed_up
from rewriter.timing.hardware import hardware
from rewriter.timing.race import Run

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from audio_dit import AudioDiT, sample


class Loop(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        state, out = q.new_zeros(q.size(0), k.size(-1), v.size(-1)), []
        for t in range(q.size(1)):
            state = g[:, t, :, None] * state + k[:, t, :, None] * v[:, t, None, :]
            out.append(0.125 * (q[:, t, None] @ state).squeeze(1))
        return torch.stack(out, 1), state


class CallCounter(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls += not op.is_view and op != torch.ops.aten._unsafe_view.default
        return op(*args, **(kwargs or {}))


def linear_attention(device: torch.device) -> dict[str, Run]:
    q, k, v, g = torch.randn(4, 16, 512, 64, device=device)
    inputs = q, k, v, g.sigmoid()
    runs = {
        "the loop": partial(Loop(), *inputs),
        "the op's plain form": partial(rewriter.ops.gated_linear_attention.plain, *inputs, scale=0.125),
    }
    for name, run in runs.items():
        with CallCounter() as counter:
            run()
        print(f"{name}: {counter.calls} operator calls, views aside")
    return {**runs, "rewriter": partial(rewriter.optimize(Loop(), strict=True), *inputs)}


class Attention(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return nn.functional.scaled_dot_product_attention(q, k, v, mask)


def long_attention(device: torch.device) -> dict[str, Run]:
    """One head, so that it also shows whether every core is used."""
    model, runs = rewriter.optimize(Attention(), strict=True), {}
    for tokens in (10_000, 20_000, 40_000):
        mask = torch.arange(tokens, device=device)[None] % 1000 > 0
        inputs = *torch.randn(3, 1, 1, tokens, 128, device=device).bfloat16(), mask
        runs[f"eager, {tokens} tokens"] = partial(Attention(), *inputs)
        runs[f"rewriter, {tokens} tokens"] = partial(model, *inputs)
    return runs


def audio(device: torch.device) -> dict[str, Run]:
    model = AudioDiT().to(device).eval()
    variants = {
        "eager": model,
        "compile": torch.compile(twin(model)),
        "rewriter": rewriter.optimize(twin(model), strict=True),
    }
    return {name: partial(sample, variant) for name, variant in variants.items()}


def vae(device: torch.device) -> dict[str, Run]:
    """Qwen-Image's decoder at its real width, for a picture of 512 by 512."""
    from diffusers import AutoencoderKLQwenImage

    model, latents = AutoencoderKLQwenImage().to(device).eval(), torch.randn(1, 16, 1, 64, 64, device=device)
    (compiled := twin(model)).decoder.compile()
    variants = {"eager": model, "torch.compile": compiled, "rewriter": rewriter.optimize(twin(model), strict=True)}
    return {name: partial(variant.decode, latents) for name, variant in variants.items()}


def _with_and_without(model: nn.Module, *args: Any, calls: int = 1, **kwargs: Any) -> dict[str, Run]:
    variants = {"eager": model, "rewriter": rewriter.optimize(twin(model))}
    return {name: partial(_repeatedly, calls, partial(variant, *args, **kwargs)) for name, variant in variants.items()}


def ddpm(device: torch.device) -> dict[str, Run]:
    from diffusers import UNet2DModel

    model = UNet2DModel.from_pretrained("google/ddpm-cifar10-32").to(device).eval()
    return _with_and_without(model, torch.randn(1, 3, 32, 32, device=device), torch.tensor([500], device=device))


def whisper(device: torch.device) -> dict[str, Run]:
    from transformers import WhisperModel

    model, tokens = WhisperModel.from_pretrained("openai/whisper-tiny").to(device).eval(), torch.arange(8)[None]
    features = torch.randn(1, 80, 3000, device=device)
    return _with_and_without(model, features, decoder_input_ids=tokens.to(device), use_cache=False)


class NarrowBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mlp(self.norm(x))


def narrow(device: torch.device) -> dict[str, Run]:
    """A hundred calls of three blocks of width 64."""
    model = nn.Sequential(*(NarrowBlock(64) for _ in range(3))).to(device)
    return _with_and_without(model, torch.randn(1, 16, 64, device=device), calls=100)


def entry(device: torch.device) -> dict[str, Run]:
    """A thousand calls of a region with next to no work in it, so that milliseconds read as microseconds a call."""
    model, x = nn.Sequential(nn.RMSNorm(16)).to(device), torch.randn(2, 16, device=device)
    variants = {
        "eager": model,
        "torch.compile": torch.compile(twin(model), dynamic=True),
        "rewriter": rewriter.optimize(twin(model), backend="inductor", strict=True),  # so that it does not give way
    }
    return {name: partial(_repeatedly, 1000, partial(variant, x)) for name, variant in variants.items()}


def _repeatedly(calls: int, run: Run) -> None:
    for _ in range(calls):
        run()


@torch.no_grad()
def main() -> None:
    cases = {
        case.__name__: case for case in (linear_attention, audio, long_attention, vae, ddpm, whisper, narrow, entry)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    runs = cases[args.case](args.device)
    for name, run in runs.items():
        start = time.perf_counter()
        run()
        print(f"{name}: first call {time.perf_counter() - start:.1f} s")
    print(hardware(args.device))
    times, peaks = timed(runs, args.device, args.rounds)
    for name in times:
        figures = f"median {times.medians[name] * 1e3:.1f} ms, best {times.best[name] * 1e3:.1f} ms"
        print(f"{name}: {figures}, {peaks[name] / 1e6:.0f} MB added")
    if "eager" in times:
        print(f"rewriter is {speed_up(times['eager'], times['rewriter'])} times as fast as eager")


if __name__ == "__main__":
    main()
