"""Qwen-Image, or another model, at its real width: rewriter beside eager, torch.compile and the other peers."""

import argparse
import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import models
import peers
import torch
from torch.utils.flop_counter import FlopCounterMode

import rewriter
from rewriter.benchmark.comparison import Peer, compare
from rewriter.reports.benchmark import parts_of
from rewriter.reports.table import as_text


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    models.add_arguments(parser)
    parser.add_argument("--rounds", type=int, default=3, help="after a call that compiles")
    parser.add_argument("--peers", nargs="+", choices=peers.PEERS, default=peers.PEERS, help="to run beside rewriter")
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


def chosen_peers(args: argparse.Namespace) -> Iterator[tuple[str, Peer]]:
    for name in args.peers:
        is_redundant = name.endswith(peers.IN_FP32) and args.dtype == "float32"
        is_for_cpus = name.startswith(("zentorch", "openvino")) or name.endswith(peers.IN_FP32)
        is_out_of_place = (is_for_cpus and args.device.type != "cpu") or ("torchao" in name and not args.precision)
        if not (is_redundant or is_out_of_place):
            yield name, partial(peers.peer, name)


def measure(args: argparse.Namespace) -> dict[str, Any]:
    options = {"strict": True, **{name: getattr(args, name) for name in ("backend", "disable", "precision")}}
    case, progress = models.build(args, args.device), partial(print, file=sys.stderr)
    figures = compare(case, dict(chosen_peers(args)), args.rounds, progress, **options)
    return {
        **figures,
        **{name: getattr(args, name) for name in ("model", "tokens", "blocks")},
        "flops": count_flops(args),
    }


if __name__ == "__main__":
    arguments = parse_arguments()
    if arguments.profile:
        model, inputs = models.build(arguments, arguments.device)
        options = {name: getattr(arguments, name) for name in ("rounds", "backend", "disable", "precision")}
        against = "compile" if "compile" in arguments.peers else None
        print(rewriter.profile(model, kwargs=inputs, against=against, **options))
        sys.exit()
    figures = measure(arguments)
    print(as_text(parts_of(figures)))
    if arguments.record:
        with arguments.record.open("a") as file:
            print(json.dumps(figures), file=file)
