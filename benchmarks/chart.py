"""Prints the performance page's tables from the figures that qwen_image.py recorded, and draws its chart."""

import argparse
import json
import math
import statistics
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any

from rewriter.reports import benchmark

NAMES = {"qwen_image": "Qwen-Image", "qwen_image_edit": "Qwen-Image-Edit, padded", "flux": "FLUX", "wan": "Wan 1.3B"}
DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_LOSSY = ("int8", "fp8", "torchao", "torchao_freezing")
_LEFT, _WIDTH, _ROW = 270, 400, 26


def label(case: dict[str, Any]) -> str:
    return f"{NAMES[case['model']]}, {case.get('precision') or DTYPES[case['dtype']]}, {case['tokens']:,}"


def medians(case: dict[str, Any]) -> dict[str, float]:
    return {name: statistics.median(result["times"]) for name, result in case["variants"].items()}


def ours(case: dict[str, Any]) -> str:
    return case.get("precision") or "rewriter"


def best_peer(case: dict[str, Any]) -> str:
    """Only 8 bits are compared with lossy peers."""
    seconds, others = medians(case), {"rewriter", ours(case), *(() if case.get("precision") else _LOSSY)}
    return min(seconds.keys() - others, key=seconds.__getitem__)


def times(case: dict[str, Any]) -> list[list[float]]:
    return [case["variants"][name]["times"] for name in (best_peer(case), ours(case))]


def speed_up(case: dict[str, Any]) -> float:
    return statistics.median(benchmark.ratios(*times(case)))


def ratios(case: dict[str, Any]) -> dict[str, str]:
    own, eager = case["variants"][ours(case)], case["variants"]["eager"]
    return {
        "blocks, rounds": f"{case['blocks']}, {len(own['times'])}",
        "best peer": best_peer(case),
        "over the best peer": benchmark.speed_up(*times(case)),
        "matmul rate": f"{case['flops'] / medians(case)[ours(case)] / case['matmul_rate']:.0%}",
        "peak": f"{own['working_bytes'] / eager['working_bytes']:.2f}",
        "error": f"{own['error'] / eager['error']:.2f}" if eager["error"] else f"{own['error']:.0e}",
    }


def seconds(case: dict[str, Any]) -> dict[str, str]:
    return {name: f"{median:.3g}" for name, median in medians(case).items()}


def print_table(cases: list[dict[str, Any]], cells: Callable[[dict[str, Any]], dict[str, str]]) -> None:
    rows = [{"model, dtype, tokens": label(case), **cells(case)} for case in cases]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    for line in (columns, ["---"] * len(columns), *([row.get(column, "") for column in columns] for row in rows)):
        print(f"| {' | '.join(line)} |")
    print()


def chart(cases: list[dict[str, Any]]) -> str:
    most, bottom = math.ceil(max(map(speed_up, cases))), _ROW * (len(cases) + 2)
    parts = [f'<text x="10" y="20">Times as fast as the best peer: {escape(cases[0]["hardware"])}</text>']
    for index, case in enumerate(cases):
        y, width = _ROW * (index + 1.5), _WIDTH * speed_up(case) / most
        parts += [
            f'<text x="{_LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(label(case))}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{width:.1f}" height="18" fill="#3b7dbd"/>',
            f'<text x="{_LEFT + width + 6:.1f}" y="{y + 14}">{speed_up(case):.2f}</text>',
        ]
    even = _LEFT + _WIDTH / most
    parts += [
        f'<path d="M{even:.1f} {_ROW + 6}V{bottom - 10}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{even:.1f}" y="{bottom + 4}" text-anchor="middle">as fast</text>',
    ]
    size = f'width="{_LEFT + _WIDTH + 70}" height="{bottom + 14}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    args = parser.parse_args()
    cases = [json.loads(line) for line in args.figures.read_text().splitlines()]
    cases += [{**case, "precision": "int8"} for case in cases if "int8" in case["variants"]]
    print_table(cases, ratios)
    print_table(cases, seconds)
    args.chart.write_text(chart(cases))


if __name__ == "__main__":
    main()
