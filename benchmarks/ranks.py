"""`parallel=True` beside one such rank, and beside diffusers' Ulysses under torch.compile.

OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 benchmarks/ranks.py --dtype float32 --text 78
"""

import argparse
import ctypes
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import diffusers
import models
import torch
import torch.distributed as dist

import rewriter
from rewriter.numerics.tolerance import error
from rewriter.reports.benchmark import ratios
from rewriter.timing.hardware import hardware, noting_memory
from rewriter.timing.race import race, seconds_of

M_MMAP_THRESHOLD = -3
ONE, OURS, ULYSSES = "one rank", "parallel=True", "diffusers' Ulysses, compiled"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    models.add_arguments(parser)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    dist.init_process_group({"cpu": "gloo", "npu": "hccl"}.get(args.device.type, "nccl"))
    is_first, device = dist.get_rank() == 0, args.device
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device := torch.device(device.type, dist.get_node_local_rank()))
    case = models.build(args, device)
    one, ours, theirs = case.twin(), case.twin(), case.twin()
    rewriter.optimize(one.model)
    rewriter.optimize(ours.model, parallel=True, strict=True)
    theirs.model.set_attention_backend("native")
    with mock.patch("torch.accelerator.device_count", return_value=torch.accelerator.device_count() or 1):
        theirs.model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=dist.get_world_size()))
    theirs.model.compile_repeated_blocks()
    outputs = dict[str, Any]()

    def run(name: str, call: Callable[[], Any]) -> None:
        outputs[name] = call()
        dist.barrier()

    calls = {OURS: ours.run, ULYSSES: theirs.run, ONE: one.run if is_first else lambda: None}
    runs = {name: partial(run, name, call) for name, call in calls.items()}
    first = {name: seconds_of(call, device) for name, call in runs.items()}
    times = race(runs, device, args.rounds)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)  # or else the peak would show what `malloc` keeps
    race(runs, device, 1, partial(noting_memory, device, peaks := dict[str, int]()))
    if is_first:
        print(f"{hardware(device)}, {dist.get_world_size()} ranks, {args.model} in {args.dtype}")
        print("| way | seconds | its time over ours | peak MB | first call | difference |")
        for name in runs:
            over = ratios(times[name], times[OURS])
            spread = f"{statistics.median(over):.2f} ({min(over):.2f} to {max(over):.2f})"
            figures = f"{peaks[name] / 1e6:.0f} | {first[name]:.0f} s | {error(outputs[name], outputs[ONE]):.0e}"
            print(f"| {name} | {times.medians[name]:.2f} | {spread} | {figures} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
