"""What the check of the first call costs at real width: its time and its peak memory, beside ordinary calls."""

import argparse
from collections.abc import Sequence
from typing import Any

import models
import torch

from rewriter.benchmark.cases import twin
from rewriter.benchmark.comparison import timed
from rewriter.numerics.check import Compiled
from rewriter.options import Options
from rewriter.reports.report import build_report
from rewriter.runtime.session import watching
from rewriter.timing.hardware import hardware


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models.add_arguments(parser)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    reference, inputs = models.build(args, args.device)
    model, graphs = twin(reference), {}

    def run_graph(region: str, graph: Compiled, given: Sequence[Any]) -> Any:
        graphs[id(graph)] = graph
        return graph(given)

    def checked() -> None:
        """Each graph is checked as on its first call, but without the compile, whose time would drown the check's."""
        for rewrite in filter(None, (graph.rewrite for graph in graphs.values())):
            rewrite.has_run = False
        model(**inputs)

    runs = {"eager": lambda: reference(**inputs), "rewriter": lambda: model(**inputs), "with the check": checked}
    with torch.no_grad(), watching(model, Options(strict=True, check=True, intercept=run_graph)) as session:
        model(**inputs)
        times, peaks = timed(runs, args.device, args.rounds)
        assert not build_report(session.plan()).unchecked
    print(f"{args.model}, {args.dtype}, {args.blocks} blocks, {args.tokens} tokens: {hardware(args.device)}")
    for name, seconds in times.medians.items():
        print(f"{name}: {seconds:.2f} s, {peaks[name] / 1e6:.0f} MB added")


if __name__ == "__main__":
    main()
