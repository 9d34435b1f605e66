"""Qwen-Image at its real width with random weights: eager, torch.compile, with freezing, and rewriter."""

import argparse
import math
import statistics
from functools import partial

import torch
from diffusers import QwenImageTransformer2DModel
from harness import BASELINES, hardware, interleave, matmul_rate, twin, variant
from torch.utils.flop_counter import FlopCounterMode

import rewriter


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu", help="any torch device")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16", help="of the model")
    parser.add_argument("--blocks", type=int, default=2, help="the real model has 60")
    parser.add_argument("--heads", type=int, default=24, help="of 128 channels each")
    parser.add_argument("--tokens", type=int, default=4096, help="image tokens, a square number")
    parser.add_argument("--text", type=int, default=77, help="text tokens")
    parser.add_argument("--rounds", type=int, default=3, help="after one round of warm-up")
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=BASELINES, help="to run beside rewriter")
    parser.add_argument("--disable", nargs="*", default=(), help="rules and kernels to leave out")
    return parser.parse_args()


def build(args: argparse.Namespace, device: torch.device) -> tuple[torch.nn.Module, dict[str, object]]:
    torch.manual_seed(0)
    side, dtype = math.isqrt(args.tokens), getattr(torch, args.dtype)
    with device:
        model = QwenImageTransformer2DModel(num_layers=args.blocks, num_attention_heads=args.heads)
        inputs = {
            "hidden_states": torch.randn(1, side * side, 64).to(dtype),
            "encoder_hidden_states": torch.randn(1, args.text, 3584).to(dtype),
            "timestep": torch.tensor([0.5], dtype=dtype),
            "img_shapes": [[(1, side, side)]],
            "return_dict": False,
        }
    return torch.nn.Module.to(model, dtype).eval(), inputs


def count_flops(args: argparse.Namespace) -> int:
    model, inputs = build(args, torch.device("meta"))
    with FlopCounterMode(display=False) as counter:
        model(**inputs)
    return counter.get_total_flops()


def in_fp32(model: torch.nn.Module, inputs: dict[str, object]) -> torch.Tensor:
    precise = twin(model)
    precise.load_state_dict({name: x.float() for name, x in model.state_dict().items()}, assign=True)
    return precise(**{name: x.float() if torch.is_tensor(x) else x for name, x in inputs.items()})[0]


@torch.no_grad()
def main() -> None:
    args = parse_arguments()
    model, inputs = build(args, args.device)
    variants = {name: variant(name, model) for name in args.baselines}
    variants["rewriter"] = variant("rewriter", model, disable=args.disable)
    runs = {name: partial(call, **inputs) for name, call in variants.items()}

    exact = in_fp32(model, inputs)
    errors = {name: float((run()[0] - exact).norm() / exact.norm()) for name, run in runs.items()}
    rates: list[float] = []
    results = interleave(runs, args.device, args.rounds, lambda: rates.append(matmul_rate(args.device, model.dtype)))

    flops, rate = count_flops(args), statistics.median(rates)
    weights = sum(x.nbytes for x in model.parameters())
    print(rewriter.report(variants["rewriter"]), end="\n\n")
    print(f"{hardware(args.device)}; {flops / 1e12:.2f} TFLOP a call; matmul rate {rate / 1e9:.0f} GFLOP/s\n")
    print("| | median s | range s | of the matmul rate | peak MB | beyond the weights | error against fp32 |")
    print("| --- " * 7 + "|")
    for name, result in results.items():
        print(
            f"| {name} | {result.median:.3f} | {min(result.times):.3f} to {max(result.times):.3f} "
            f"| {flops / result.median / rate:.0%} | {(weights + result.working_bytes) / 1e6:.0f} "
            f"| {result.working_bytes / 1e6:.0f} | {errors[name]:.2e} |"
        )
    if args.baselines:
        best = min(args.baselines, key=lambda name: results[name].median)
        print(f"\nrewriter is {results[best].median / results['rewriter'].median:.2f} times as fast as {best}")


if __name__ == "__main__":
    main()
