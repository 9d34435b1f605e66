"""Where the gain over torch.compile comes from, on the CPU: profiled time by kind of work, and without each fusion.

A fusion's gain is smaller than the noise in a whole call, so it is read from the time outside linears and attention.
"""

import argparse
import statistics
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

import models
import torch
from harness import Run, hardware, variant

FUSIONS = {
    "QK-norm with RoPE": ["cpp_norm_rope"],
    "residual with norm, and row choice": ["cpp_residual_norm"],
}
KINDS = ("linears", "attention", "the rest")


def _kind(event: Any) -> str | None:
    if any(word in event.name for word in ("linear", "addmm", "aten::mm", "convolution")):
        return KINDS[0]
    return KINDS[1] if "attention" in event.name else None


def _add_up(events: Iterable[Any], seconds: Counter[str]) -> None:
    for event in events:
        kind = _kind(event)
        seconds[kind or KINDS[2]] += (event.cpu_time_total if kind else event.self_cpu_time_total) / 1e6
        if not kind:
            _add_up(event.cpu_children, seconds)


def profile(run: Run) -> Counter[str]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as recorded:
        run()
    seconds: Counter[str] = Counter()
    _add_up((event for event in recorded.events() if event.cpu_parent is None), seconds)
    return seconds


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    models.add_arguments(parser)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    model, inputs = models.build(args, args.device)
    variants = {name: variant(name, model) for name in ("compile", "rewriter")}
    variants |= {f"without {name}": variant("rewriter", model, disable=names) for name, names in FUSIONS.items()}
    for call in variants.values():
        call(**inputs)
    rounds = [{name: profile(partial(call, **inputs)) for name, call in variants.items()} for _ in range(args.rounds)]
    ms = {name: [1e3 * statistics.median(r[name][kind] for r in rounds) for kind in KINDS] for name in variants}
    print(f"{hardware(args.device)}; milliseconds\n\n| | {' | '.join(KINDS)} |\n" + "| --- " * 4 + "|")
    for name, times in ms.items():
        print(f"| {name} | {' | '.join(f'{time:.0f}' for time in times)} |")
    gains = dict(zip(KINDS, (old - new for old, new in zip(ms["compile"], ms["rewriter"], strict=True)), strict=True))
    total = sum(gains.values())
    gains |= {f"of the rest, {name}": ms[f"without {name}"][2] - ms["rewriter"][2] for name in FUSIONS}
    print()
    for name, gain in gains.items():
        print(f"{name}: {gain:.0f} ms, {gain / total:.1%} of the gain")


if __name__ == "__main__":
    main()
