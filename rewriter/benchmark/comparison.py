"""Runs one case in several ways, in interleaved rounds, and gives the figures as JSON can hold them."""

import os
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn

from rewriter.api import optimize, report
from rewriter.benchmark.cases import Case
from rewriter.errors import summary
from rewriter.ir.nodes import dtype_name
from rewriter.numerics.liveness import require_live_devices
from rewriter.numerics.tolerance import error
from rewriter.platforms.platform import Platform
from rewriter.reports.benchmark import OURS
from rewriter.timing.hardware import hardware, matmul_rate, noting_memory
from rewriter.timing.race import Around, Race, race

Run = Callable[[], Tensor]
Peer = Callable[[Case], Run]
SIMULATOR = "REWRITER_SIMULATED_LAUNCHES"  # a simulated device names its Counter there, as `module:name`
_HOPELESS = 2  # times the best peer's time in the first round; such a peer gets no further round


def eager(case: Case) -> Run:
    return case.run


def compiler_of(platform: Platform) -> Peer:
    def compiled(case: Case) -> Run:
        return Case(torch.compile(case.twin().model, backend=platform.stock_compiler()), case.inputs).run  # type: ignore[arg-type]

    return compiled


def timed(
    runs: Mapping[str, Callable[[], Any]], device: torch.device, rounds: int, around: Around = nullcontext
) -> tuple[Race, dict[str, int]]:
    """The times of interleaved rounds, and the most bytes that each run has added to the memory in use."""
    peaks: dict[str, int] = {}

    @contextmanager
    def watched(name: str) -> Iterator[None]:
        with around(name), noting_memory(device, peaks, name):
            yield

    return race(runs, device, rounds, watched), peaks


@torch.no_grad()
def compare(
    case: Case, peers: Mapping[str, Peer], rounds: int, progress: Callable[[str], None], **options: Any
) -> dict[str, Any]:
    """`options` are those of `optimize`. With a precision, rewriter runs both with it and without."""
    weight, precision = next(case.model.parameters()), options.get("precision")
    ours = {OURS: {name: x for name, x in options.items() if name not in ("precision", "max_error")}}
    ours |= {precision: options} if precision else {}
    models = {name: optimize(case.twin().model, **each) for name, each in ours.items()}
    makers: dict[str, Peer] = {**{name: partial(_of_model, model) for name, model in models.items()}, **peers}
    progress("Running the original in fp32")
    exact, runs, errors, left_out = case.in_fp32().run().cpu(), {}, {}, {}
    for name, make in makers.items():  # ours come first, so that a vendor's packages are imported as for a user
        progress(f"Compiling and warming up: {name}")
        try:
            run = make(case)
            for _ in range(1 if weight.is_cpu else 3):  # a CUDA graph is recorded on a second call
                errors[name] = error(run().cpu(), exact)
            runs[name] = run
        except Exception as failure:  # a peer is not installed, or cannot take this model or this chip
            if name in ours:
                raise
            require_live_devices(weight, failure)
            left_out[name] = summary(failure)
    progress("Measuring")
    counter = os.environ.get(SIMULATOR)
    figures = _counted(runs, resolve_name(counter)) if counter else _measured(runs, set(ours), weight, rounds)
    reports = {name: report(model) for name, model in models.items()}
    for name, variant in figures["variants"].items():
        variant |= {"error": errors[name], **({"report": reports[name].to_dict()} if name in reports else {})}
    machine = {"hardware": hardware(weight.device), "chip": reports[OURS].chip, "versions": reports[OURS].versions}
    return {"version": 1, "dtype": dtype_name(weight.dtype), **machine, **figures, "left_out": left_out}


def _of_model(model: nn.Module, case: Case) -> Run:
    return Case(model, case.inputs).run


def _counted(runs: Mapping[str, Run], launches: Counter[str]) -> dict[str, Any]:
    """A simulated device proves calls, and not speed."""
    variants = {}
    for name, run in runs.items():
        before = launches.total()
        run()
        variants[name] = {"launches": launches.total() - before}
    return {"is_simulated": True, "variants": variants}


def _measured(runs: Mapping[str, Run], own: set[str], weight: Tensor, rounds: int) -> dict[str, Any]:
    rates: list[float] = []

    @contextmanager
    def beside_the_matmul_rate(name: str) -> Iterator[None]:
        yield
        if name == OURS:
            rates.append(matmul_rate(weight.device, weight.dtype))

    times, peaks = timed(runs, weight.device, 1, beside_the_matmul_rate)
    best = min((seconds for name, seconds in times.medians.items() if name not in own), default=0)
    runs = {name: run for name, run in runs.items() if name in own or times.medians[name] < _HOPELESS * best}
    if rounds > 1:  # the first round has only sorted out the hopeless, and warmed up the rest
        more_times, more_peaks = timed(runs, weight.device, rounds, beside_the_matmul_rate)
        times.update(more_times)
        peaks.update(more_peaks)
    variants = {name: {"times": seconds, "working_bytes": peaks.get(name)} for name, seconds in times.items()}
    return {"is_simulated": False, "matmul_rate": statistics.median(rates), "variants": variants}
