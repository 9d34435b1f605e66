"""A calibration in words and rows, for a terminal and for the sheet."""

from collections.abc import Iterator

from rich.console import RenderableType

from rewriter.plan.calibration import Calibration
from rewriter.reports.table import grid, heading, paragraph

TECHNIQUE_COLUMNS = ["technique", "error", "speed-up", "result"]
REQUEST_COLUMNS = ["request", "error", "PSNR", "forecast calls"]


def headline(found: Calibration) -> str:
    return (
        f"The worst request's error is {found.error:.2g}, for a target of {found.target:.2g} under "
        f"max_error={found.max_error:g}. The first runs {found.speed_up:.2f} times as fast as the lossless path, and "
        f"{found.speed_up_over_original:.2f} times as fast as the original. It took {found.runs} runs, of at most "
        f"{found.most_runs}."
    )


def technique_rows(found: Calibration) -> list[list[str]]:
    return [[x.name, _figure(x.error, "{:.2g}"), _figure(x.speed_up, "{:.2f}"), x.remark] for x in found.techniques]


def request_rows(found: Calibration) -> list[list[str]]:
    return [
        [str(index), f"{x.error:.2g}", _figure(x.psnr, "{:.1f} dB"), f"{x.forecast} of {x.calls}" if x.calls else ""]
        for index, x in enumerate(found.requests)
    ]


def _figure(number: float | None, form: str) -> str:
    return "" if number is None else form.format(number)


def parts_of(found: Calibration) -> Iterator[RenderableType]:
    yield heading("Calibration")
    yield paragraph(headline(found), "  ")
    if calls := found.computed_calls + found.forecast_calls:
        yield paragraph(f"Since then, {found.forecast_calls} of the denoisers' {calls} calls were forecast.", "  ")
    yield from grid("What each technique gave", TECHNIQUE_COLUMNS, technique_rows(found))
    yield from grid("Calibrated requests", REQUEST_COLUMNS, request_rows(found))
