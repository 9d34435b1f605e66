"""Qwen-Image, or another model, at its real width: rewriter beside eager, torch.compile and the other peers."""

import argparse
import json
import statistics
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import harness
import models
import torch
from torch.utils.flop_counter import FlopCounterMode

import rewriter
from rewriter.errors import summary
from rewriter.timing.hardware import hardware, matmul_rate
from rewriter.timing.race import seconds_of

_HOPELESS = 2  # times the best peer's time in the first round; such a peer gets no further round


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    models.add_arguments(parser)
    parser.add_argument("--rounds", type=int, default=3, help="after a call that compiles")
    parser.add_argument(
        "--peers", nargs="+", choices=harness.PEERS, default=harness.PEERS, help="to run beside rewriter"
    )
    parser.add_argument("--backend", default="auto", help="rewriter's, such as inductor_cudagraphs")
    parser.add_argument("--precision", choices=["int8", "fp8"], help="adds rewriter in 8 bits, and torchao's int8")
    parser.add_argument("--disable", nargs="*", default=(), help="rules and kernels to leave out")
    parser.add_argument("--profile", action="store_true", help="print `rewriter.profile`, op by op, instead")
    parser.add_argument("--record", type=Path, help="a file to append the figures to, for chart.py")
    return parser.parse_args()


def count_flops(args: argparse.Namespace) -> int:
    model, inputs = models.build(args, torch.device("meta"))
    with FlopCounterMode(display=False) as counter:
        model(**inputs)
    return counter.get_total_flops()


def warmed_up(run: harness.Run, device: torch.device) -> harness.Run:
    for _ in range(1 if device.type == "cpu" else 3):  # a CUDA graph is recorded on a second call
        run()
    return run


def _is_lossy(name: str) -> bool:
    return name.startswith("torchao") or name in ("int8", "fp8")


def int8_rate(device: torch.device, size: int = 3072) -> float:
    x = torch.randint(-127, 128, (size, size), dtype=torch.int8, device=device)
    return 2 * size**3 / statistics.median(seconds_of(lambda: torch._int_mm(x, x.t()), device) for _ in range(5))


def peers(args: argparse.Namespace, case: models.Case, left_out: dict[str, str]) -> Iterator[tuple[str, harness.Run]]:
    for name in args.peers:
        is_redundant = name.endswith(harness.IN_FP32) and args.dtype == "float32"
        is_for_cpus = name.startswith(("zentorch", "openvino")) or name.endswith(harness.IN_FP32)
        if is_redundant or (is_for_cpus and args.device.type != "cpu") or (_is_lossy(name) and not args.precision):
            continue
        print(f"preparing {name}", file=sys.stderr)
        try:
            run = harness.peer(name, *case)
            # Eager on a CPU has nothing to warm up.
            yield name, run if (name, args.device.type) == ("eager", "cpu") else warmed_up(run, args.device)
        except Exception as error:  # it is not installed, or cannot take this model or this CPU
            left_out[name] = summary(error)


@torch.no_grad()
def measure(args: argparse.Namespace) -> dict[str, Any]:
    model, inputs = case = models.build(args, args.device)
    exact = harness.eager(*harness.in_fp32(*case))()
    ours = rewriter.optimize(harness.twin(model), strict=True, backend=args.backend, disable=args.disable)
    left_out: dict[str, str] = {}
    variants = {"rewriter": warmed_up(harness.eager(ours, inputs), args.device), **dict(peers(args, case, left_out))}
    if args.precision:
        low = rewriter.optimize(harness.twin(model), strict=True, backend=args.backend, precision=args.precision)
        variants[args.precision] = warmed_up(harness.eager(low, inputs), args.device)
    outputs: dict[str, torch.Tensor] = {}
    rates: list[float] = []
    int8_rates: list[float] = []

    def run(name: str) -> None:
        outputs[name] = variants[name]()

    @contextmanager
    def beside_the_matmul_rate(name: str) -> Iterator[None]:
        print(f"running {name}", file=sys.stderr)
        yield
        if name == "rewriter":
            rates.append(matmul_rate(args.device, model.dtype))
        if name == "int8":
            int8_rates.append(int8_rate(args.device))

    runs = {name: partial(run, name) for name in variants}
    times, peaks = harness.timed(runs, args.device, 1, beside_the_matmul_rate)
    own = "rewriter", args.precision
    best = min((seconds for name, seconds in times.medians.items() if name not in own), default=0)
    runs = {name: run for name, run in runs.items() if name in own or times.medians[name] < _HOPELESS * best}
    if args.rounds > 1:  # the first round has only sorted out the hopeless, and warmed up the rest
        more_times, more_peaks = harness.timed(runs, args.device, args.rounds, beside_the_matmul_rate)
        times.update(more_times)
        peaks.update(more_peaks)
    print(rewriter.report(ours), end="\n\n")
    return {
        **{name: getattr(args, name) for name in ("model", "dtype", "tokens", "blocks")},
        "hardware": hardware(args.device),
        "flops": count_flops(args),
        "matmul_rate": statistics.median(rates),
        "int8_rate": statistics.median(int8_rates) if int8_rates else None,
        "left_out": left_out,
        "variants": {
            name: {
                "times": seconds,
                "working_bytes": peaks.get(name),
                "error": float((outputs[name] - exact).norm() / exact.norm()),
            }
            for name, seconds in times.items()
        },
    }


def show(case: dict[str, Any]) -> None:
    flops, rate = case["flops"], case["matmul_rate"]
    medians = {name: statistics.median(result["times"]) for name, result in case["variants"].items()}
    print(f"{case['hardware']}; {flops / 1e12:.2f} TFLOP a call; matmul rate {rate / 1e9:.0f} GFLOP/s\n")
    print("| | median s | range s | of the matmul rate | MB that a call adds | error against fp32 |")
    print("| --- " * 6 + "|")
    for name, result in case["variants"].items():
        times, working = result["times"], result["working_bytes"] or 0
        print(
            f"| {name} | {medians[name]:.3f} | {min(times):.3f} to {max(times):.3f} "
            f"| {flops / medians[name] / rate:.0%} | {working / 1e6:.0f} | {result['error']:.2e} |"
        )
    for own in [name for name in medians if name in ("rewriter", "int8", "fp8")]:
        for name in (name for name in medians if name != own and (_is_lossy(own) or not _is_lossy(name))):
            ratio = harness.speed_up(*(case["variants"][each]["times"] for each in (name, own)))
            print(f"{own} is {ratio} times as fast as {name}")
    if int8 := case["int8_rate"]:
        print(f"int8 runs at {flops / medians['int8'] / int8:.0%} of the int8 matmul rate, {int8 / 1e9:.0f} GOP/s")
    for name, reason in case["left_out"].items():
        print(f"{name} did not run: {reason}")


if __name__ == "__main__":
    arguments = parse_arguments()
    if arguments.profile:
        model, inputs = models.build(arguments, arguments.device)
        options = {name: getattr(arguments, name) for name in ("rounds", "backend", "disable", "precision")}
        against = "compile" if "compile" in arguments.peers else None
        print(rewriter.profile(model, kwargs=inputs, against=against, **options))
        sys.exit()
    figures = measure(arguments)
    show(figures)
    if arguments.record:
        with arguments.record.open("a") as file:
            print(json.dumps(figures), file=file)
