"""`calibrate`: checks what it is given, and leaves the pipeline as it was if anything fails."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from rewriter.api import report, require_regions, restore, start, with_weights
from rewriter.errors import RewriteError
from rewriter.frontend.components import chosen, is_denoiser
from rewriter.frontend.progress import counting
from rewriter.lossy.controller import Controller
from rewriter.lossy.other_caches import refusing_other_caches
from rewriter.options import Options, checked_max_error
from rewriter.reports.files import check_destination, drafting
from rewriter.reports.report import Report
from rewriter.reports.sheet import as_sheet
from rewriter.runtime.calibration import Calibrator, most_runs
from rewriter.runtime.requests import Requests
from rewriter.runtime.session import Session
from rewriter.runtime.stand_in import SESSION


def calibrate(
    pipe: Any,
    requests: Sequence[Mapping[str, Any]],
    *,
    max_error: float,
    precision: str | None = None,
    skip_steps: bool = False,
    sheet: str | PathLike[str] | None = None,
    **options: Any,
) -> Report:
    """Optimizes a pipeline in place, with the fastest lossy setting that keeps these requests within `max_error`.

    The choice is then frozen. It takes the options of `optimize` too. If it raises, the pipeline is as it was.

    Args:
        requests: keyword arguments for `pipe(...)`, with several seeds for each kind of request that will be served.
        max_error: the most that a request's final output may differ from the original's, as a relative L2 error.
        precision: "int8" or "fp8" lets the blocks' linears run in 8 bits.
        skip_steps: lets the denoiser's output be forecast on some steps.
        sheet: an .html file for the pictures side by side, and a plot of error against speed.
    """
    requests, most = _checked_requests(pipe, requests), checked_max_error(max_error)
    if not (precision or skip_steps):
        raise ValueError('there is nothing to calibrate: pass precision="int8", skip_steps=True or both')
    modules = chosen(pipe, options.pop("components", None))
    settings = Options(**options, precision=precision, max_error=most if precision else None)
    require_regions(settings, modules.values())
    if sheet is not None:
        check_destination(Path(sheet), [".html"])
        if not find_spec("PIL"):
            raise RewriteError("the sheet of pictures needs Pillow; pip install pillow")
    for module in modules.values():
        settings.platform_for(with_weights(module, "calibrate").parameters()).set_up(settings.target)
    denoisers = {name: x for name, x in modules.items() if skip_steps and is_denoiser(name)}
    with _undone_on_failure(modules.values()), counting(most_runs(len(requests), bool(precision), skip_steps)) as count:
        runs = Requests(pipe, requests, count)
        with runs.leaving_the_random_state():
            with refusing_other_caches(denoisers):
                runs.run_as_written()
            controllers = {name: _awaiting_calibration(x, replace(settings)) for name, x in modules.items()}
            outputs = Calibrator(runs, controllers, most, precision).calibrate(skip_steps)
        found = report(pipe)
        if sheet is not None and found.calibration:
            pictures = [(exact.pictures(), ours.pictures()) for exact, ours in zip(runs.exact, outputs, strict=True)]
            with drafting(Path(sheet)) as draft:
                draft.write_text(as_sheet(type(pipe).__name__, found.calibration, requests, pictures), encoding="utf-8")
    return found


def _checked_requests(pipe: Any, requests: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    if not callable(pipe):
        raise TypeError(f"calibrate calls the pipeline, and a {type(pipe).__name__} cannot be called")
    found = list(requests) if isinstance(requests, Iterable) else []
    if not found or not all(isinstance(request, Mapping) for request in found):
        raise TypeError('`requests` takes one or more dicts of keyword arguments, as in [{"prompt": "a cat"}]')
    return found


@contextmanager
def _undone_on_failure(modules: Collection[nn.Module]) -> Iterator[None]:
    """The modules start as written. A failure gives each its earlier options and choice again."""
    sessions: list[Session] = [vars(x)[SESSION] for module in modules for x in module.modules() if SESSION in vars(x)]
    earlier = [(x.model, x.shared.options, x.controller and x.controller.state()) for x in sessions]
    try:
        for module in modules:
            restore(module)
        yield
    except BaseException:
        for module in modules:
            restore(module)
        for model, options, choice in earlier:
            start(Session(model, replace(options), choice))
        raise


def _awaiting_calibration(module: nn.Module, options: Options) -> Controller:
    session = Session(module, options, {})
    assert session.controller
    session.controller.awaits_calibration = True
    start(session)
    return session.controller
