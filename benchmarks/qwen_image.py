"""Qwen-Image, or another model, at its real width: eager, torch.compile, with freezing, and rewriter."""

import argparse
import json
import statistics
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import models
import torch
from harness import BASELINES, twin, variant
from torch.utils.flop_counter import FlopCounterMode

import rewriter
from rewriter.measure.timing import hardware, interleave, matmul_rate


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    models.add_arguments(parser)
    parser.add_argument("--rounds", type=int, default=3, help="after a call that compiles")
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=BASELINES, help="to run beside rewriter")
    parser.add_argument("--backend", default="auto", help="rewriter's, such as inductor_cudagraphs")
    parser.add_argument("--disable", nargs="*", default=(), help="rules and kernels to leave out")
    parser.add_argument("--profile", action="store_true", help="print `rewriter.profile`, op by op, instead")
    parser.add_argument("--record", type=Path, help="a file to append the figures to, for chart.py")
    return parser.parse_args()


def count_flops(args: argparse.Namespace) -> int:
    model, inputs = models.build(args, torch.device("meta"))
    with FlopCounterMode(display=False) as counter:
        model(**inputs)
    return counter.get_total_flops()


def in_fp32(model: torch.nn.Module, inputs: dict[str, Any]) -> torch.Tensor:
    """The reference for the errors. An fp32 model's is its own eager result."""
    precise = twin(model)
    precise.load_state_dict({name: x.float() for name, x in model.state_dict().items()}, assign=True)
    return precise(**models.in_dtype(inputs, torch.float32))[0]


@torch.no_grad()
def measure(args: argparse.Namespace) -> dict[str, Any]:
    model, inputs = models.build(args, args.device)
    variants = {name: variant(name, model) for name in args.baselines}
    variants["rewriter"] = variant("rewriter", model, backend=args.backend, disable=args.disable)
    outputs: dict[str, torch.Tensor] = {}

    def run(name: str) -> None:
        outputs[name] = variants[name](**inputs)[0]

    exact = in_fp32(model, inputs)
    # Eager on a CPU has nothing left to warm up; a CUDA graph is recorded on a second call.
    for name in [name for name in variants if name != "eager"] if args.device.type == "cpu" else [*variants] * 3:
        run(name)
    rates: list[float] = []
    runs = {name: partial(run, name) for name in variants}

    @contextmanager
    def beside_the_matmul_rate(name: str) -> Iterator[None]:
        print(f"running {name}", file=sys.stderr)
        yield
        rates.append(matmul_rate(args.device, model.dtype))

    results = interleave(runs, args.device, args.rounds, beside_the_matmul_rate)
    print(rewriter.report(variants["rewriter"]), end="\n\n")
    return {
        **{name: getattr(args, name) for name in ("model", "dtype", "tokens", "blocks")},
        "hardware": hardware(args.device),
        "flops": count_flops(args),
        "matmul_rate": statistics.median(rates),
        "weight_bytes": sum(x.nbytes for x in model.parameters()),
        "variants": {
            name: {**vars(result), "error": float((outputs[name] - exact).norm() / exact.norm())}
            for name, result in results.items()
        },
    }


def show(case: dict[str, Any]) -> None:
    flops, rate = case["flops"], case["matmul_rate"]
    medians = {name: statistics.median(result["times"]) for name, result in case["variants"].items()}
    print(f"{case['hardware']}; {flops / 1e12:.2f} TFLOP a call; matmul rate {rate / 1e9:.0f} GFLOP/s\n")
    print("| | median s | range s | of the matmul rate | peak MB | beyond the weights | error against fp32 |")
    print("| --- " * 7 + "|")
    for name, result in case["variants"].items():
        times, working = result["times"], result["working_bytes"] or 0
        print(
            f"| {name} | {medians[name]:.3f} | {min(times):.3f} to {max(times):.3f} "
            f"| {flops / medians[name] / rate:.0%} | {(case['weight_bytes'] + working) / 1e6:.0f} "
            f"| {working / 1e6:.0f} | {result['error']:.2e} |"
        )
    ours = medians.pop("rewriter")
    for name, seconds in medians.items():
        print(f"rewriter is {seconds / ours:.2f} times as fast as {name}")


if __name__ == "__main__":
    arguments = parse_arguments()
    if arguments.profile:
        model, inputs = models.build(arguments, arguments.device)
        options = {name: getattr(arguments, name) for name in ("rounds", "backend", "disable")}
        against = "compile" if "compile" in arguments.baselines else None
        print(rewriter.profile(model, kwargs=inputs, against=against, **options))
        sys.exit()
    figures = measure(arguments)
    show(figures)
    if arguments.record:
        with arguments.record.open("a") as file:
            print(json.dumps(figures), file=file)
