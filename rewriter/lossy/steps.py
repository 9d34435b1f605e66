"""Skips steps: a request follows a calibrated script, in which some calls' outputs are forecast from earlier ones.

A request is one run of the sampling loop, and its state lives in that loop's frame. So it ends with the request,
however that ends, and no thread or later request can reach it.
"""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewriter._torch import pytree
from rewriter.cache.disk import digest
from rewriter.plan.fallback import Fallback, Kind

_STATE = "__rewriter_request__"  # among the frame's locals
_PLAIN = (type(None), bool, int, float, str)
Sources = tuple[tuple[int, float], ...]  # calls, each with its weight
Inputs = dict[str, Any]  # a call's arguments, flattened, by path


class Line(NamedTuple):
    """One call of a denoiser."""

    component: str
    time: float
    output: str  # its shapes, but for the batch
    sources: Sources = ()  # what it returns is their sum; with none it returns its own output
    is_forecast: bool = False  # else it is computed, and is among any sources


@dataclass(frozen=True)
class Script:
    """One kind of request."""

    loop: str  # the function that makes the calls
    settings: dict[str, Any]
    clocks: dict[str, str]  # by component: the input that holds the timestep
    moving: dict[str, list[str]]  # and those that differ at each step; the others say which branch a call is
    lines: list[Line]

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Script":
        lines = [Line._make((*x[:3], tuple(map(tuple, x[3])), x[4])) for x in stored["lines"]]
        return cls(**{**stored, "lines": lines})


class _Kept(NamedTuple):
    conditions: Inputs
    leaves: list[Any]
    structure: Any


@dataclass
class _Request:
    scripts: Sequence[Script]  # those that it has followed so far
    calls: int = 0
    kept: dict[int, _Kept] = field(default_factory=dict)
    checked: set[str] = field(default_factory=set)


class _Departure(Exception):
    """The request is of no calibrated kind."""


class Skipper:
    """One denoiser's part in the scripts."""

    def __init__(
        self,
        component: str,
        scripts: Sequence[Script],
        obstacle: Callable[[], str | None],
        tell: Callable[[Fallback], None],
    ) -> None:
        self._component, self._scripts, self._obstacle, self._tell = component, scripts, obstacle, tell
        self._loops, self._key = {script.loop for script in scripts}, f"{_STATE}{digest(repr(scripts))}"
        self.calls: Counter[str] = Counter()

    def call(self, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        if (frame := next((x for x in frames() if place(x) in self._loops), None)) is None:
            self._depart(_Request(()), f"it was not called from {min(self._loops)}")
            return self._computed(run)
        inputs, request = inputs_of(args, kwargs), frame.f_locals.setdefault(self._key, new := _Request(()))
        try:
            if request is new:
                request.scripts = self._scripts_for(frame)
            line = self._advance(request, inputs) if request.scripts else None
            conditions = self._conditions(request, inputs) if line else {}
            for source in request.kept.keys() & dict(line.sources if line else ()):
                _require_the_same(request.kept[source].conditions, conditions)
        except _Departure as departure:
            self._depart(request, str(departure))
            line = None
        if not line:
            return self._computed(run)
        if line.is_forecast:
            self.calls["forecast"] += 1
        else:
            conditions = pytree.tree_map_only(Tensor, torch.clone, conditions)
            self._keep(request, conditions, output := self._computed(run))
            if not (line.sources and request.scripts):
                return output
        return _blended(request, line.sources)

    def _computed(self, run: Callable[[], Any]) -> Any:
        self.calls["computed"] += 1
        return run()

    def _scripts_for(self, frame: FrameType) -> list[Script]:
        alike = [script for script in self._scripts if script.loop == place(frame)]
        then, now = alike[0].settings, settings_of(frame)
        if fitting := [script for script in alike if script.settings == now]:
            return fitting
        name = next(name for name in (*then, *now) if then.get(name) != now.get(name))
        raise _Departure(f"its {name} is {now.get(name)}, not {then.get(name)}")

    def _advance(self, request: _Request, inputs: Inputs) -> Line:
        """What this call is to do. Where the scripts disagree, it is simply computed."""
        name, index = self._component, request.calls
        if name not in request.checked and (obstacle := self._obstacle()):
            raise _Departure(obstacle)
        request.checked.add(name)
        request.calls += 1
        request.scripts = [
            script
            for script in request.scripts
            if index < len(script.lines)
            and script.lines[index][:2] == (name, time_of(inputs.get(script.clocks.get(name, ""))))
        ]
        if not request.scripts:
            raise _Departure(f"its steps or its guidance differ, from call {index + 1} on")
        needed = {source for script in request.scripts for line in script.lines[index:] for source, _ in line.sources}
        request.kept = {source: kept for source, kept in request.kept.items() if source in needed}
        line, *others = (script.lines[index] for script in request.scripts)
        return line if all(x.sources == line.sources for x in others) else Line(*line[:3])

    def _conditions(self, request: _Request, inputs: Inputs) -> Inputs:
        moving = request.scripts[0].moving[self._component]
        return {path: str(getattr(x, "shape", "")) if path in moving else x for path, x in inputs.items()}

    def _keep(self, request: _Request, conditions: Inputs, output: Any) -> None:
        index, (leaves, structure) = request.calls - 1, pytree.tree_flatten(output)
        request.scripts = [script for script in request.scripts if script.lines[index].output == shapes_of(leaves)]
        if not request.scripts:
            self._depart(request, "it has another size")
        elif any(index in dict(line.sources) for script in request.scripts for line in script.lines[index:]):
            request.kept[index] = _Kept(conditions, pytree.tree_map_only(Tensor, torch.clone, leaves), structure)

    def _depart(self, request: _Request, why: str) -> None:
        request.scripts, request.kept, rest = (), {}, " that is left" if request.calls > 2 else ""
        self._tell(
            Fallback(Kind.UNCALIBRATED, f"a kind of request is not calibrated, so it runs every step{rest}: {why}")
        )


def _require_the_same(then: Inputs, conditions: Inputs) -> None:
    for path in then.keys() | conditions.keys():
        if not _is_same(then.get(path), conditions.get(path)):
            raise _Departure(f"its input {path} has changed part-way")


def _blended(request: _Request, sources: Sources) -> Any:
    earlier = [request.kept[index] for index, _ in sources]

    def blended(*leaves: Any) -> Any:
        if not isinstance(last := leaves[-1], Tensor):
            return last
        wide = torch.promote_types(last.dtype, torch.float32)
        return sum(x.to(wide) * weight for x, (_, weight) in zip(leaves, sources, strict=True)).to(last.dtype)  # type: ignore[union-attr]

    return pytree.tree_unflatten(list(map(blended, *(kept.leaves for kept in earlier))), earlier[-1].structure)


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.device == b.device and torch.equal(a, b)
    return a is b or (type(a) is type(b) and isinstance(a, _PLAIN) and a == b)


def frames() -> Iterator[FrameType]:
    """From the innermost outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def place(frame: FrameType) -> str:
    """Without its folder, which differs between machines."""
    return f"{getattr(code := frame.f_code, 'co_qualname', code.co_name)} in {PurePath(code.co_filename).name}"


def settings_of(frame: FrameType) -> dict[str, Any]:
    """What changes a forecast's harm and does not show in the calls: the scheduler, and floats such as the guidance.

    An integer counts only where a float is declared, since the others count samples or are seeds.
    """
    code, values = frame.f_code, frame.f_locals
    owner, found = values.get("self"), dict[str, Any]()
    declared = _declared_floats(frame.f_globals if owner is None else type(owner).__mro__, code)
    for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        kinds, x = (int, float) if name in declared else float, values.get(name)
        if isinstance(x, kinds):
            found[name] = float(x)
        elif isinstance(x, list | tuple) and x and all(isinstance(item, kinds) for item in x):
            found[name] = list(map(float, x))
    if (scheduler := getattr(owner, "scheduler", None)) is not None:
        steps, config = getattr(scheduler, "timesteps", None), getattr(scheduler, "config", None)
        found |= {"scheduler": type(scheduler).__name__, "count of steps": None if steps is None else len(steps)}
        entries = config.items() if isinstance(config, Mapping) else ()
        found |= {f"scheduler's {key}": x for key, x in entries if isinstance(x, _PLAIN) and not key.startswith("_")}
    return found


def _declared_floats(homes: Any, code: CodeType) -> set[str]:
    """By their annotations or their defaults. `homes` are the function's globals, or the classes of its owner."""
    spaces = [homes] if isinstance(homes, dict) else map(vars, homes)
    functions = (inspect.unwrap(space[code.co_name]) for space in spaces if callable(space.get(code.co_name)))
    function = next((x for x in functions if getattr(x, "__code__", None) is code), None)
    parameters = inspect.signature(function).parameters.values() if function else ()
    return {x.name for x in parameters if isinstance(x.default, float) or "float" in str(x.annotation)}


def inputs_of(args: Any, kwargs: Any) -> Inputs:
    named = {**{f"#{index}": x for index, x in enumerate(args)}, **kwargs}
    flat = ((name, pytree.tree_flatten_with_path(x)[0]) for name, x in named.items())
    return {name + pytree.keystr(path): leaf for name, leaves in flat for path, leaf in leaves}


def time_of(x: Any) -> float | None:
    """None for what cannot be a timestep. One for each token may be zero where a picture is given."""
    if isinstance(x, Tensor) and x.numel() and x.dtype != torch.bool and not x.is_complex():
        least, most = (x := x.detach().cpu()).min(), x.max()
        return float(most) if bool(((x == least) | (x == most)).all()) else None
    return float(x) if isinstance(x, int | float) and not isinstance(x, bool) else None


def shapes_of(leaves: Sequence[Any]) -> str:
    """Empty for an output that cannot be forecast."""
    tensors = [x for x in leaves if not isinstance(x, _PLAIN)]
    if not tensors or not all(isinstance(x, Tensor) and x.is_floating_point() for x in tensors):
        return ""
    return repr([list(x.shape[1:]) for x in tensors])
