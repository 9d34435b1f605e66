"""The memory that the tuner, the check and the trial of 8 bits add to a device at their peaks. It times nothing.

tests/platforms/ascend/simulate benchmarks/memory.py --device npu --backend mindiesd --heads 2 --tokens 1089
"""

import argparse
import gc
import os
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import models
import torch

import rewriter
from rewriter.benchmark.cases import twin
from rewriter.numerics.widening import higher_precision
from rewriter.timing.hardware import noting_memory


@torch.no_grad()
def peaks_of(args: argparse.Namespace) -> dict[str, int]:
    (original, inputs), peaks = models.build(args, args.device), dict[str, int]()

    def note(name: str, model: Callable[..., Any]) -> None:
        gc.collect()
        with noting_memory(args.device, peaks, name):
            model(**inputs)

    note("eager", original)
    note("the tuner", tuned := rewriter.optimize(twin(original), backend=args.backend, check=False))
    note("later calls", tuned)
    checked = rewriter.optimize(twin(original), backend=args.backend, check=True)  # with the graphs just tuned
    note("the check", checked)
    assert not rewriter.report(checked).unchecked
    with higher_precision(next(original.parameters())):
        note("the original in higher precision, for a check in doubt", original)
    lossy = rewriter.optimize(twin(original), backend=args.backend, precision="int8", max_error=0.05)
    note("the trial of int8, with the weights' copies", lossy)
    note("later calls in int8", lossy)
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    models.add_arguments(parser)
    parser.add_argument("--backend", default="auto", help="a named one never gives way to the original")
    warnings.filterwarnings("ignore", ".*they still run in")
    with tempfile.TemporaryDirectory() as os.environ["REWRITER_CACHE_DIR"]:  # cached times would spare the tuner
        peaks = peaks_of(parser.parse_args())
    for name, peak in peaks.items():
        print(f"{name}: {peak / 1e6:.0f} MB, {peak / peaks['eager']:.2f} times eager's")


if __name__ == "__main__":
    main()
