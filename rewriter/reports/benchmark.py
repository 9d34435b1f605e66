"""A benchmark's figures, for a terminal."""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import RenderableType

from rewriter.reports.table import grid, paragraph

OURS = "rewriter"


def ratios(theirs: Sequence[float], ours: Sequence[float]) -> list[float]:
    """Within each round, where both have met the same load. A hopeless peer has run only one."""
    return [a / b for a, b in zip(theirs, ours, strict=False)]


def speed_up(theirs: Sequence[float], ours: Sequence[float]) -> str:
    found = ratios(theirs, ours)
    return f"{statistics.median(found):.2f} ({min(found):.2f} to {max(found):.2f})"


def parts_of(figures: Mapping[str, Any]) -> Iterator[RenderableType]:
    variants = figures["variants"]
    own = {name: x["report"] for name, x in variants.items() if "report" in x}
    case = f"{figures['model']} in {figures['dtype']}, {figures['blocks']} blocks, {figures['tokens']:,} tokens"
    yield paragraph(f"{case}, on {figures['hardware']}", style="bold")
    if figures["is_simulated"]:
        rows = [[name, str(x["launches"]), f"{x['error']:.2e}"] for name, x in variants.items()]
        yield from grid("One call, on a simulated device that shows no speed", ["way", "launches", "error"], rows)
    else:
        rows = [
            [
                name,
                f"{1e3 * statistics.median(x['times']):.1f}",
                f"{(x['working_bytes'] or 0) / 1e6:.0f}",
                f"{x['error']:.2e}",
            ]
            for name, x in variants.items()
        ]
        yield from grid("One call", ["way", "ms", "MB added", "error"], rows)
        rows = [
            [other, *(speed_up(x["times"], variants[name]["times"]) if name != other else "" for name in own)]
            for other, x in variants.items()
        ]
        yield from grid("Times as fast, within each round", ["as", *own], rows)
    yield paragraph("The error is relative, against the original in fp32.", "  ")
    for name, report in own.items():
        sites = [*report["matches"], *report["fusions"], *report["tuned"]] if name == OURS else []
        kernels = Counter((x["op"], x["kernel"]) for x in sites)
        kernels.update((f"in {x['dtype']}", x["kernel"]) for x in report["precision"])
        rows = [[op, str(count), kernel] for (op, kernel), count in sorted(kernels.items())]
        yield from grid(f"Kernels of {name}", ["op", "sites", "kernel"], rows)
        rows = [list(row) for row in dict.fromkeys((x["kind"], x["reason"]) for x in report["fallbacks"])]
        yield from grid(f"Fallbacks of {name}", ["kind", "reason"], rows)
    yield from grid("Did not run", ["way", "reason"], list(figures["left_out"].items()))
    yield ""
    versions = ", ".join(f"{package} {version}" for package, version in figures["versions"].items())
    yield paragraph(f"Chip: {figures['chip']}, with {versions}" if figures["chip"] else f"With {versions}")
