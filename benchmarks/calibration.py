"""Error against time on trained weights and unseen seeds: `calibrate`, fewer steps, a second-order solver and caches.

The digits need `pip install mlxtend cache-dit`. Every way runs on rewriter's lossless path with the backend `eager`.
"""

import argparse
import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import diffusers
import digits
import torch

import rewriter
from rewriter.reports.benchmark import ratios
from rewriter.timing.hardware import hardware
from rewriter.timing.race import race

STEPS, FEWER, SEEN = 50, (25, 14, 10), range(4)
LOSSLESS = "lossless", STEPS
Way = tuple[tuple[str, float], Any, int]  # its family and setting, its pipeline and its steps
Points = dict[str, list[tuple[float, float]]]
COLORS = ("#1c5fd0", "#8d99aa", "#237a3b", "#c2410c", "#9c2bb0")


def ddpm() -> Any:
    pipe = diffusers.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32")
    pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config, clip_sample=False)
    return pipe


class _Solver(diffusers.DPMSolverMultistepScheduler):
    """DPM-Solver++ 2M, for pipelines that pass DDIM's or flow matching's own arguments."""

    def step(self, output: Any, timestep: Any, sample: Any, return_dict: bool = True, **_: Any) -> Any:
        return super().step(output, timestep, sample, return_dict=return_dict)

    def set_timesteps(self, steps: Any = None, device: Any = None, sigmas: Any = None, **_: Any) -> None:
        super().set_timesteps(steps or len(sigmas), device)


def ways(make: Callable[[], Any], request: Callable[..., dict[str, Any]], budgets: list[float]) -> Iterator[Way]:
    def lossless() -> Any:
        return rewriter.optimize(make(), backend="eager")

    yield LOSSLESS, (plain := lossless()), STEPS
    for budget in budgets:
        requests = [request([seed], STEPS) for seed in SEEN]
        found = rewriter.calibrate(
            pipe := make(), requests, max_error=budget, skip_steps=True, backend="eager"
        ).calibration
        first = found.requests[0]
        print(f"max_error={budget}: {first.forecast} of {first.calls} calls are forecast, error {found.error:.4f}")
        yield ("calibrate", budget), pipe, STEPS
    solver, is_a_flow = lossless(), hasattr(plain, "transformer")
    flow = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
    solver.scheduler = _Solver(**flow) if is_a_flow else _Solver.from_config(plain.scheduler.config)
    for name, pipe in {"fewer steps": plain, "DPM-Solver++ 2M": solver}.items():
        yield from (((name, steps), pipe, steps) for steps in FEWER)
    for threshold in (0.05, 0.15, 0.4) if is_a_flow else ():  # the caches take no UNet
        import cache_dit

        (pipe := lossless()).transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold))
        yield ("FirstBlockCache", threshold), pipe, STEPS
        (pipe := lossless()).__class__ = type(type(pipe).__name__, (type(pipe),), {})  # cache-dit patches the class
        config = cache_dit.DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=4, residual_diff_threshold=threshold)
        cache_dit.enable_cache(pipe, cache_config=config, calibrator_config=cache_dit.TaylorSeerCalibratorConfig())
        yield ("cache-dit", threshold), pipe, STEPS


def measure(
    make: Callable[[], Any], options: Callable[[list[int]], dict[str, Any]], args: argparse.Namespace
) -> Points:
    def request(seeds: list[int], steps: int) -> dict[str, Any]:
        return {
            **options(seeds),
            "num_inference_steps": steps,
            "generator": [torch.Generator().manual_seed(x) for x in seeds],
        }

    def quiet() -> Any:
        (pipe := make()).set_progress_bar_config(disable=True)
        return pipe

    def run(name: Any, pipe: Any, steps: int, seeds: list[int]) -> None:
        outputs[name] = torch.as_tensor(pipe(**request(seeds, steps)).images).flatten(1)

    outputs, runs, unseen = {}, {}, list(range(100, 100 + args.seeds))
    run("exact", quiet(), STEPS, unseen)
    for name, pipe, steps in ways(quiet, request, args.budgets):
        run(name, pipe, steps if name[0] == "calibrate" else 2, unseen)  # which traces
        runs[name] = partial(run, name, pipe, steps, unseen)
    times, points = race(runs, torch.device("cpu"), args.rounds), Points()
    for name in runs:
        errors = (outputs[name] - outputs["exact"]).norm(dim=1) / outputs["exact"].norm(dim=1)
        speed_up = statistics.median(found := ratios(times[LOSSLESS], times[name]))
        spread = f"{min(found):.2f} to {max(found):.2f}"
        print(
            f"| {name[0]}, {name[1]} | {speed_up:.2f} ({spread}) | {errors.mean():.4f} | {errors.max():.4f} |",
            flush=True,
        )
        if name != LOSSLESS:
            points.setdefault(name[0], []).append((1 / speed_up, float(errors.mean())))
    return points


def chart(cases: dict[str, Points]) -> str:
    def at(time: float, error: float) -> tuple[float, float]:
        return round(300 * min(time, 1), 1), round(min(max(-70 * math.log10(error or 1e-9), 0), 210), 1)

    parts = []
    for index, (title, points) in enumerate(cases.items()):
        parts.append(
            f'<g transform="translate({55 + 380 * index} 35)"><text y="-14">{escape(title)}: mean error</text>'
        )
        for error in (1, 0.1, 0.01, 0.001):
            y = at(0, error)[1]
            parts.append(
                f'<path d="M0 {y}H300" stroke="#dde2e9"/><text x="-6" y="{y + 4}" text-anchor="end">{error}</text>'
            )
        parts += [f'<text x="{300 * x}" y="228" text-anchor="middle">{x:.0%}</text>' for x in (0, 0.25, 0.5, 0.75, 1)]
        parts.append('<text x="150" y="246" text-anchor="middle">of the time of 50 steps</text>')
        for row, (color, (name, line)) in enumerate(zip(COLORS, points.items(), strict=False)):
            places = sorted(at(*point) for point in line)
            parts.append(f'<polyline points="{" ".join(f"{x},{y}" for x, y in places)}" fill="none" stroke="{color}"/>')
            parts += [f'<circle cx="{x}" cy="{y}" r="3" fill="{color}"/>' for x, y in places]
            parts.append(f'<text x="300" y="{14 + 14 * row}" text-anchor="end" fill="{color}">{escape(name)}</text>')
        parts.append("</g>")
    size = f'width="{380 * len(cases)}" height="290"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    parser.add_argument("--cases", nargs="+", choices=["ddpm", "digits"], default=["ddpm", "digits"])
    parser.add_argument("--weights", type=Path, default=Path("digits.pt"), help="trained first, if the file is missing")
    parser.add_argument("--training-steps", type=int, default=1200)
    parser.add_argument("--budgets", nargs="+", type=float, default=[0.03])
    parser.add_argument("--seeds", type=int, default=8, help="unseen ones, in one batch")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if "digits" in args.cases and not args.weights.exists():
        digits.train(args.weights, args.training_steps)
    cases = {
        "ddpm": (ddpm, lambda seeds: {"batch_size": len(seeds), "output_type": "np"}),
        "digits": (partial(digits.pipeline, args.weights), digits.request),
    }
    print(hardware(torch.device("cpu")), "\n| way | speed-up | mean error | worst error |")
    with torch.no_grad():
        args.chart.write_text(chart({name: measure(*cases[name], args) for name in args.cases}))


if __name__ == "__main__":
    main()
