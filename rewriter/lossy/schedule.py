"""Works out a request's steps and branches from its denoisers' calls alone, and plans which steps to compute."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from rewriter._torch import pytree
from rewriter.lossy.identity import checksum
from rewriter.lossy.steps import Line, Script, frames, inputs_of, place, settings_of, shapes_of, time_of


class Shape(NamedTuple):
    spacing: float  # the gaps between computed steps grow with this power; at 1 they are even
    corrects: bool  # a computed step makes up for the forecasts before it, which suits samplers that add outputs up


SHAPES = Shape(1.0, True), Shape(1.3, True), Shape(0.9, True), Shape(1.0, False)
_LEAST_COMPUTED = 3  # of a stretch: a forecast needs the first two, and the last sets the details
_MOST_BRANCHES = 4


class _Call(NamedTuple):
    component: str
    values: dict[str, int | str]  # by input: what tells its values apart
    shapes: dict[str, Any]
    times: dict[str, float | None]
    output: str


class Schedule(NamedTuple):
    script: Script  # with no forecast
    # A stretch is steps that follow one another with the same branches, and a step is the indices of its calls.
    stretches: list[list[list[int]]]

    def planned(self, share: float, shape: Shape) -> Script:
        """That share of the steps is computed. The others extend the line through the latest two."""
        lines = list(self.script.lines)
        for steps in self.stretches:
            computed = _spread(max(_LEAST_COMPUTED, round(share * len(steps))), len(steps), shape.spacing)
            for branch in zip(*steps, strict=True):
                times = [lines[index].time for index in branch]
                for a, b, c in zip(computed, computed[1:], computed[2:], strict=False):
                    for step in range(b + 1, c):
                        slope = (times[step] - times[b]) / (times[b] - times[a])
                        sources = (branch[a], -slope), (branch[b], 1 + slope)
                        lines[branch[step]] = lines[branch[step]]._replace(sources=sources, is_forecast=True)
                    if shape.corrects and c > b + 1:
                        weights = zip((branch[a], branch[b], branch[c]), _correction(times, a, b, c), strict=True)
                        lines[branch[c]] = lines[branch[c]]._replace(sources=tuple(weights))
        return replace(self.script, lines=lines)


def _correction(times: Sequence[float], a: int, b: int, c: int) -> tuple[float, float, float]:
    """The weights of three outputs in what step c returns.

    The parabola through them shows how far each forecast since b was off. Those misses, each times its step's length,
    are added to c's output, as in a predictor-corrector. It halves the error on both models of the benchmark.
    """
    lengths = [after - before for before, after in pairwise(times)]
    misses = sum((times[x] - times[a]) * (times[x] - times[b]) * lengths[x] for x in range(b + 1, c))
    gain = misses / ((times[c] - times[a]) * (times[c] - times[b]) * lengths[min(c, len(lengths) - 1)])
    slope = (times[c] - times[b]) / (times[b] - times[a])
    return gain * slope, -gain * (1 + slope), 1 + gain


def _spread(count: int, steps: int, spacing: float) -> list[int]:
    chosen = [0, 1]
    for index in range(2, min(count, steps)):
        ideal = 1 + round((steps - 2) * ((index - 1) / (count - 2)) ** spacing)
        chosen.append(max(min(ideal, steps - count + index), chosen[-1] + 1))
    return chosen


class Recorder:
    """Notes the calls of one request."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._common: list[FrameType] = []  # the frames around all of them, of which the innermost is the loop
        self._settings: dict[FrameType, dict[str, Any]] = {}

    def call(self, component: str, args: Any, kwargs: Any, run: Any) -> Any:
        if not self._calls:
            self._common = list(frames())
            self._settings = {frame: settings_of(frame) for frame in self._common}
        around = set(frames())
        self._common = [frame for frame in self._common if frame in around]
        inputs = inputs_of(args, kwargs)
        values = {path: checksum(x) if isinstance(x, Tensor) else repr(x) for path, x in inputs.items()}
        shapes = {path: getattr(x, "shape", None) for path, x in inputs.items()}
        times, output = {path: time_of(x) for path, x in inputs.items()}, run()
        self._calls.append(_Call(component, values, shapes, times, shapes_of(pytree.tree_leaves(output))))
        return output

    def schedule(self) -> Schedule | str:
        """Or why no step can be skipped."""
        loop = self._common[0] if self._common else None
        settings, self._common, self._settings = self._settings.get(loop), [], {}  # type: ignore[arg-type]
        clocks, moving = {}, {}
        for name in dict.fromkeys(call.component for call in self._calls):
            calls = [call for call in self._calls if call.component == name]
            if (clock := _clock(calls)) is None:
                return f"no input of {name or 'the model'} is a timestep"
            clocks[name], moving[name] = clock, _moving(calls, clock)
        if loop is None or settings is None:
            return "no denoiser was called in the request's own thread"
        lines = [Line(x.component, x.times[clocks[x.component]], x.output) for x in self._calls]  # type: ignore[arg-type]
        branches = [
            (
                x.component,
                x.output,
                x.shapes,
                {path: y for path, y in x.values.items() if path not in moving[x.component]},
            )
            for x in self._calls
        ]
        stretches = [x for x in _stretches(list(_steps(lines)), lines, branches) if len(x) > _LEAST_COMPUTED]
        if not stretches:
            return f"no {_LEAST_COMPUTED + 1} steps in a row have the same branches and return only floats"
        return Schedule(Script(place(loop), settings, clocks, moving, lines), stretches)


def _clock(calls: Sequence[_Call]) -> str | None:
    """Of the inputs that are always one number, that with the most values."""
    times = {path: {call.times.get(path) for call in calls} for path in calls[0].times}
    return max((path for path in times if None not in times[path]), key=lambda path: len(times[path]), default=None)


def _moving(calls: Sequence[_Call], clock: str) -> list[str]:
    seen = defaultdict(set)
    for call in calls:
        for path, value in call.values.items():
            seen[path].add(value)
    steps = len(seen[clock])
    return sorted(
        path for path, values in seen.items() if len(values) >= min(steps, max(steps / 2, _MOST_BRANCHES + 1))
    )


def _steps(lines: Sequence[Line]) -> Iterator[list[int]]:
    """A step ends when the time changes, unless the next denoiser only counts it in another unit."""
    times, last = defaultdict(set), {line.component: index for index, line in enumerate(lines)}
    for line in lines:
        times[line.component].add(line.time)
    step = [0]
    for index, (before, line) in enumerate(pairwise(lines), 1):
        own = [lines[x].time for x in step if lines[x].component == line.component]
        has_another_unit = last[before.component] >= index and line.time not in times[before.component]
        if line.time != own[0] if own else line.time != before.time and not has_another_unit:
            yield step
            step = []
        step.append(index)
    yield step


def _stretches(steps: list[list[int]], lines: Sequence[Line], branches: Sequence[Any]) -> Iterator[list[list[int]]]:
    def continues(stretch: list[list[int]], step: list[int]) -> bool:
        if [branches[x] for x in step] != [branches[x] for x in stretch[-1]] or not all(lines[x].output for x in step):
            return False
        by_call = zip(*stretch[-2:], step, strict=True)
        gaps = ([lines[b].time - lines[a].time for a, b in pairwise(calls)] for calls in by_call)
        return all(min(each) > 0 or max(each) < 0 for each in gaps)  # time runs one way

    stretch = steps[:1]
    for step in steps[1:]:
        if not continues(stretch, step):
            yield stretch
            stretch = []
        stretch.append(step)
    yield stretch
