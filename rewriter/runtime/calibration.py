"""Finds the fastest lossy setting with which whole requests stay within a budget, and freezes it."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from rewriter.frontend.components import is_denoiser
from rewriter.lossy import budget
from rewriter.lossy.budget import Setting
from rewriter.lossy.controller import Calibrated, Controller, has_ranks
from rewriter.lossy.schedule import SHAPES, Recorder, Schedule
from rewriter.lossy.steps import Script
from rewriter.numerics.outputs import Output
from rewriter.plan.calibration import Calibration, Point, RequestResult
from rewriter.plan.fallback import Fallback, Kind
from rewriter.runtime.requests import Requests, Variant
from rewriter.timing.race import race, winner

AS_WRITTEN, LOSSLESS, STEPS, BOTH = "as written", "lossless", "skipped steps", "both"
_BISECTIONS = 6
_FIRST_SHARE = 0.4  # of the steps; the shapes are compared there
_ROUNDS, _MARGIN = 2, 1.03
_NO_FIT = "it does not fit the budget"


def most_runs(requests: int, has_knobs: bool, skips: bool) -> int:
    passes = 4 + budget.MOST_PASSES * has_knobs + (len(SHAPES) + _BISECTIONS * (1 + has_knobs)) * skips
    return passes * requests + _ROUNDS * (2 + has_knobs + skips + (has_knobs and skips))


class _Choice(NamedTuple):
    has_knobs: bool
    share: float  # of the steps, which are computed
    error: float


class Calibrator:
    def __init__(
        self, requests: Requests, controllers: Mapping[str, Controller], max_error: float, precision: str | None
    ) -> None:
        self._requests, self._max_error, self._precision = requests, max_error, precision or ""
        self._names = {controller: name for name, controller in controllers.items()}
        self._knobs = {controller: controller.knobs for controller in self._names if controller.knobs}
        # The fewer the requests, the likelier that another one is worse than all of them.
        self._target = max_error * min(budget.MARGIN, len(requests) / (len(requests) + 1))
        self._order = list(range(len(requests)))  # the worst first, since a trial ends at the first that fails
        self._schedules: dict[int, Schedule] = {}
        self._shape = SHAPES[0]
        self._trials: list[tuple[str, float, dict[int, float]]] = []  # each with its error and its requests' seconds
        self._remarks: dict[str, str] = {}  # why a technique is not used
        self._seconds: dict[int, float] = {}  # of each request on the lossless path

    def calibrate(self, skips: bool) -> list[Output]:
        """Returns what the requests give with the choice."""
        choices = {LOSSLESS: (lossless := _Choice(False, 1.0, self._run_losslessly(skips)))}
        if is_spent := lossless.error > self._target:
            why = f"the lossless path's roundings alone give an error of {lossless.error:.2g}"
            self._remarks = dict.fromkeys([STEPS, self._precision], why)
        skipping = self._fewest_steps(lossless, self._choose_shape()) if self._schedules and not is_spent else lossless
        if skipping.share < 1:
            choices[STEPS] = skipping
        if self._knobs and not is_spent:
            choices |= self._with_knobs(skipping)
        speed_ups = self._race(choices)
        chosen = choices[name := self._fastest(choices, speed_ups)]
        outputs, results = zip(*(self._result(index, chosen) for index in range(len(self._requests))), strict=True)
        techniques = [
            Point(x, choices[x].error, speed_ups[x], "chosen" if x == name else "it is no faster than the choice")
            if x in choices
            else Point(x, None, None, self._remarks.get(x, _NO_FIT))
            for x in filter(None, [self._precision, STEPS if skips else "", BOTH if BOTH in choices else ""])
        ]
        for knobs in () if chosen.has_knobs else self._knobs.values():
            knobs.turn_all_off(f"calibration has left {self._precision} out, as {techniques[0].remark}")
        result = Calibration(
            max_error=self._max_error,
            target=self._target,
            requests=results,
            speed_up=speed_ups[name],
            speed_up_over_original=speed_ups[name] / speed_ups[AS_WRITTEN],
            techniques=techniques,
            trials=[
                Point(name, error, self._relative(seconds)) for name, error, seconds in self._trials if error < math.inf
            ],
            runs=self._requests.runs,
            most_runs=most_runs(len(outputs), bool(self._knobs), skips),
        )
        for controller, component in self._names.items():
            controller.freeze(
                Calibrated(component, result, self._scripts(chosen.share) if is_denoiser(component) else [])
            )
        if name == LOSSLESS:
            causes = "; ".join(f"for {x.name}, {x.remark}" for x in techniques)
            next(iter(self._names)).tell(Fallback(Kind.PRECISION, f"nothing lossy runs: {causes}"))
        return list(outputs)

    def _result(self, index: int, chosen: _Choice) -> tuple[Output, RequestResult]:
        exact, output = self._requests.exact[index], self._requests.run(index, variant := self._variant(chosen))
        calls = sum((skipper.calls for skipper in variant.skippers.values()), Counter())
        return output, RequestResult(output.error(exact), output.psnr(exact), calls.total(), calls["forecast"])

    def _relative(self, seconds: Mapping[int, float]) -> float:
        return sum(self._seconds[index] for index in seconds) / sum(seconds.values())

    def _fastest(self, choices: Mapping[str, _Choice], speed_ups: Mapping[str, float]) -> str:
        """Ranks must agree, and their clocks do not. So they take 8 bits to be a third faster."""
        seconds = {
            name: choice.share * (0.75 if choice.has_knobs else 1) if has_ranks() else 1 / speed_ups[name]
            for name, choice in choices.items()
            if name != LOSSLESS or STEPS not in choices
        }
        return winner(seconds, STEPS if STEPS in choices else LOSSLESS, _MARGIN)

    def _run_losslessly(self, records: bool) -> float:
        """The first pass compiles, and shows each request's steps. The second is timed."""
        for index in range(len(self._requests)):
            recorder = Recorder() if records else None
            self._requests.run(index, Variant(self._names, recorder=recorder))
            if isinstance(found := recorder and recorder.schedule(), str):
                self._remarks.setdefault(STEPS, f"in request {index}, {found}")
            elif found:
                self._schedules[index] = found
        error = self._error(LOSSLESS, Variant(self._names), True)
        *_, self._seconds = self._trials[-1]
        return error

    def _scripts(self, share: float) -> list[Script]:
        planned = (schedule.planned(share, self._shape) for schedule in self._schedules.values() if share < 1)
        return list({repr(script): script for script in planned}.values())

    def _variant(self, choice: _Choice) -> Variant:
        settings = {x: Setting(knobs.is_on) for x, knobs in self._knobs.items() if choice.has_knobs}
        return Variant(self._names, settings, self._scripts(choice.share))

    def _error(self, name: str, variant: Variant, is_complete: bool = False) -> float:
        errors, seconds = {}, {}
        for index in self._order:
            errors[index] = self._requests.run(index, variant).error(self._requests.exact[index])
            seconds[index] = self._requests.seconds
            if variant.departures:  # it has run every step, so its error says nothing
                errors[index], self._remarks[STEPS] = math.inf, f"request {index} makes other calls each time"
            if errors[index] > self._target and not is_complete:
                break
        self._order.sort(key=lambda index: -errors.get(index, 0))
        if name:
            self._trials.append((name, max(errors.values()), seconds))
        return max(errors.values())

    def _try(self, has_knobs: bool, share: float, is_complete: bool = False) -> _Choice:
        name = f"{f'{self._precision}, ' if has_knobs else ''}{share:.0%} of the steps"
        choice = _Choice(has_knobs, share, math.inf)
        return choice._replace(error=self._error(name, self._variant(choice), is_complete))

    @property
    def _steps(self) -> int:
        return max(len(stretch) for schedule in self._schedules.values() for stretch in schedule.stretches)

    def _choose_shape(self) -> _Choice:
        """An error in one step says little about the picture, so the final outputs decide this too."""
        found = {}
        for self._shape in SHAPES:
            found[self._shape] = self._try(False, round(_FIRST_SHARE * self._steps) / self._steps, True)
        self._shape = min(found, key=lambda shape: found[shape].error)
        return found[self._shape]

    def _fewest_steps(self, best: _Choice, known: _Choice) -> _Choice:
        """Bisects the count of computed steps. `best` computes all of them."""
        steps = self._steps
        too_few, tried = 2, known
        for remaining in reversed(range(_BISECTIONS + 1)):
            if tried.error <= self._target:
                best = tried
            else:
                too_few = max(too_few, round(tried.share * steps))
            enough = round(best.share * steps)
            if enough - too_few < 2 or not remaining:
                break
            tried = self._try(best.has_knobs, (too_few + enough) // 2 / steps)
        return best

    def _with_knobs(self, skipping: _Choice) -> dict[str, _Choice]:
        """The errors are about independent, so with skipped steps each technique gets half of the target's square."""
        is_first = True

        def error_with(settings: Sequence[Setting]) -> float:
            nonlocal is_first
            variant = Variant(self._names, dict(zip(self._knobs, settings, strict=True)))
            if any(setting.estimates for setting in settings):
                return self._requests.run(0, variant).error(self._requests.exact[0])
            is_complete, is_first = is_first, False  # every request has to show its knobs
            return self._error("" if is_complete else f"some of {self._precision}", variant, is_complete)

        target = self._target / math.sqrt(2) if skipping.share < 1 else self._target
        if not (fit := budget.fit(list(self._knobs.values()), target, error_with)).chosen:
            self._remarks[self._precision] = _NO_FIT if fit.possible else "no linear can take it"
            return {}
        found = {self._precision: (alone := _Choice(True, 1.0, fit.error))}
        if skipping.share < 1:
            too_few = _Choice(True, skipping.share - 1 / self._steps, math.inf)
            if (both := self._fewest_steps(alone, too_few)).share < 1:
                found[BOTH] = both
        return found

    def _race(self, choices: Mapping[str, _Choice]) -> dict[str, float]:
        """Each one's speed-up over the lossless path, on the first request."""
        variants = {AS_WRITTEN: None, **{name: self._variant(choice) for name, choice in choices.items()}}
        runs = {name: partial(self._requests.run, 0, variant) for name, variant in variants.items()}
        best = race(runs, torch.device("cpu"), _ROUNDS).best  # an output on the host has been waited for
        return {name: best[LOSSLESS] / seconds for name, seconds in best.items()}
