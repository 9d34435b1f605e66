"""The error of 8-bit linears on real weights, beside torchao's, and the share of the work that each budget allows."""

import argparse
import math
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import models
import peers
import torch
from transformers import AutoModel, AutoTokenizer

import rewriter
from rewriter.benchmark.cases import twin
from rewriter.lossy.attention import is_attention

SMOL, DINO = "HuggingFaceTB/SmolLM2-135M-Instruct", "facebook/dinov2-small"
_INPUTS = 5
_WITH_ATTENTION = {"backend": "eager", "precision": "int8", "kernels": {"quantized_attention": "cpp_flash_int8"}}
_COLORS = {SMOL: "#1c5fd0", DINO: "#c2410c"}
Point = tuple[float, float]  # the share of the work in int8, and the error


def texts() -> list[dict[str, Any]]:
    """Passages of Python's language reference."""
    words = topics["execmodel"] + topics["objects"]
    ids = AutoTokenizer.from_pretrained(SMOL)(words, return_tensors="pt").input_ids
    return [{"input_ids": part.clone(), "use_cache": False} for part in ids.split(256, 1)[:_INPUTS]]


def pictures() -> list[dict[str, Any]]:
    """Noise with the spectrum of photographs."""
    frequencies = torch.fft.fftfreq(224)[:, None].hypot(torch.fft.rfftfreq(224)).clamp(min=1 / 224)
    noise = torch.randn(_INPUTS, 2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    images = torch.fft.irfft2(torch.fft.rfft2(noise + 2 * noise[:, :, :1]) / frequencies)
    return [{"pixel_values": x / x.std()} for x in images]


@torch.no_grad()
def measure(name: str, inputs: list[dict[str, Any]], budgets: list[float]) -> tuple[list[Point], float]:
    original = AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    exact = [original(**x)[0] for x in inputs]

    def errors(model: Callable[..., Any], which: slice = slice(None)) -> list[float]:
        return [float((model(**x)[0] - y).norm() / y.norm()) for x, y in zip(inputs[which], exact[which], strict=True)]

    def row(title: str, found: list[float], share: float, passes: object = "") -> None:
        cells = name.rpartition("/")[2], title, f"{share:.0%}", f"{found[0]:.3f}", f"{max(found[1:]):.3f}", str(passes)
        print(f"| {' | '.join(cells)} |", flush=True)

    row("torchao", theirs := errors(peers.with_torchao(original)), 1)
    points = []
    for budget in (None, *budgets):
        model = rewriter.optimize(twin(original), backend="eager", precision="int8", max_error=budget)
        first, report = errors(model, slice(1)), rewriter.report(model)
        share = sum(x.flops for x in report.precision if x.is_eight_bit) / sum(x.flops for x in report.precision)
        # The class's own `forward`, so that no later check tightens the choice for these inputs.
        others = errors(partial(type(model).forward, model), slice(1, None))
        title = f"max_error={budget}" if budget else "no budget"
        row(title, first + others, share, *(x.extra_passes for x in report.budget))
        points.append((share, first[0]))
    model = rewriter.optimize(twin(original), **_WITH_ATTENTION)
    row("no budget, attention too", errors(model), 1)
    print(f"| | {attentions(model)} |")
    return sorted(points), theirs[0]


def attentions(model: torch.nn.Module) -> str:
    found = [x for x in rewriter.report(model).precision if is_attention(x.module)]
    errors = (
        f"{statistics.median(x.error for x in found):.3f} in the median, and {max(x.error for x in found):.3f} at most"
    )
    return f"{sum(x.is_eight_bit for x in found)} of {len(found)} attentions in int8; their own errors are {errors}"


@torch.no_grad()
def with_huge_activations() -> None:
    """A few channels of Qwen-Image's residual stream reach 2e7. Here random weights are scaled to do that."""
    args = argparse.Namespace(model="qwen_image", dtype="bfloat16", blocks=4, heads=4, tokens=1024, text=0, inner=False)
    original, inputs = models.build(args, torch.device("cpu"))
    for layer in (original.img_in, original.txt_in):
        layer.weight[:4] *= 1e7
    model = rewriter.optimize(twin(original), **_WITH_ATTENTION)
    ours, exact = (each(**inputs)[0].float() for each in (model, original))
    print(f"With activations of 2e7, the error is {(ours - exact).norm() / exact.norm():.3f}: {attentions(model)}")


def chart(curves: dict[str, tuple[list[Point], float]]) -> str:
    def place(share: float, error: float) -> tuple[float, float]:
        return round(70 + 420 * share, 1), round(20 - 110 * math.log10(max(error, 0.002) / 0.5), 1)

    parts = ['<text x="280" y="335" text-anchor="middle">Share of the work in int8</text>']
    parts += [f'<text x="{place(x / 4, 1)[0]}" y="312" text-anchor="middle">{x / 4:.0%}</text>' for x in range(5)]
    parts.append('<text transform="translate(16 160) rotate(-90)" text-anchor="middle">Error of the output</text>')
    for error in (0.003, 0.01, 0.03, 0.1, 0.3):
        y = place(0, error)[1]
        parts.append(f'<path d="M70 {y}H490" stroke="#ddd"/><text x="62" y="{y + 4}" text-anchor="end">{error}</text>')
    for index, (name, (points, theirs)) in enumerate(curves.items()):
        color, places = _COLORS[name], [place(*point) for point in points]
        line = " ".join(f"{x},{y}" for x, y in places)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{color}" stroke-width="2"/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="3.5" fill="{color}"/>' for x, y in places]
        x, y = place(1, theirs)
        parts.append(f'<circle cx="{x}" cy="{y}" r="4" fill="white" stroke="{color}" stroke-width="2"/>')
        parts.append(f'<text x="{x + 10}" y="{y + 4}" fill="{color}">torchao</text>')
        parts.append(f'<text x="80" y="{66 + 18 * index}" fill="{color}">{name.rpartition("/")[2]}</text>')
    head = '<svg xmlns="http://www.w3.org/2000/svg" width="570" height="345" font-family="sans-serif" font-size="13">'
    return "\n".join([head, '<rect width="570" height="345" fill="white"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    parser.add_argument("--budgets", nargs="+", type=float, default=[0.03, 0.02, 0.01])
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*they still run in")
    print("| model | | work in int8 | first call | worst of four others | extra passes |\n" + "| --- " * 6 + "|")
    cases = {SMOL: texts(), DINO: pictures()}
    args.chart.write_text(chart({name: measure(name, inputs, args.budgets) for name, inputs in cases.items()}))
    with_huge_activations()
