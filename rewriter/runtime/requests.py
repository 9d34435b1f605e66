"""Runs a pipeline's requests again and again, each time with another lossy setting, and judges what they return."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from rewriter._torch import pytree
from rewriter.errors import RewriteError
from rewriter.frontend.components import is_denoiser
from rewriter.lossy.budget import Setting
from rewriter.lossy.controller import Controller, Run, current_trial
from rewriter.lossy.schedule import Recorder
from rewriter.lossy.steps import Script, Skipper
from rewriter.numerics.outputs import Output
from rewriter.numerics.snapshot import Generator, Snapshot, global_generators
from rewriter.plan.fallback import Fallback
from rewriter.runtime.region import running_as_written


@dataclass
class Variant:
    """A setting of the knobs, and a plan for the steps. Without either it is the lossless path."""

    names: Mapping[Controller, str]
    settings: Mapping[Controller, Setting] = field(default_factory=dict)
    scripts: Sequence[Script] = ()
    recorder: Recorder | None = None

    def __post_init__(self) -> None:
        self._estimated: set[Controller] = set()
        self.departures: list[Fallback] = []  # of requests that did not repeat their calls
        self.skippers = {
            controller: Skipper(name, self.scripts, lambda: None, self.departures.append)
            for controller, name in self.names.items()
            if self.scripts and is_denoiser(name)
        }

    def call(self, controller: Controller, args: Any, kwargs: Any, run: Run) -> Any:
        if controller not in self.names:  # a model that is optimized by itself, and whose own choice waits
            with controller.under_its_choice():
                return run()
        setting, name = self.settings.get(controller) or Setting(None), self.names[controller]
        if setting.estimates and controller in self._estimated:  # they cost a run of a block for each of its linears
            setting = replace(setting, estimates=False)
        self._estimated.add(controller)
        with controller.knobs.under(setting) if controller.knobs else nullcontext():
            if self.recorder and is_denoiser(name):
                return self.recorder.call(name, args, kwargs, run)
            return self.skippers[controller].call(args, kwargs, run) if controller in self.skippers else run()


class Requests:
    def __init__(self, pipe: Any, requests: Sequence[Mapping[str, Any]], on_run: Callable[[], None]) -> None:
        self._pipe, self._requests, self._on_run = pipe, requests, on_run
        self._starts: list[Snapshot] = []
        self.exact: list[Output] = []
        self.runs, self.seconds = 0, 0.0  # of the latest run

    def __len__(self) -> int:
        return len(self._requests)

    @contextmanager
    def leaving_the_random_state(self) -> Iterator[None]:
        start = self._random_state()
        try:
            yield
        finally:
            start.restore()

    def _random_state(self) -> Snapshot:
        leaves = pytree.tree_leaves([dict(request) for request in self._requests])
        return Snapshot([], [*global_generators(leaves), *filter(None, map(Generator.of, leaves))])

    def run_as_written(self) -> None:
        """Each request starts where the one before has left the random state, so those with no seed differ."""
        for index in range(len(self)):
            self._starts.append(self._random_state())
            self.exact.append(output := self.run(index, None))
            if not output.tensors:
                raise RewriteError(f"request {index} returns no picture, array or tensor to judge")
            if not all(x.isfinite().all() for x in output.tensors):
                raise RewriteError(f"request {index} returns numbers that are not finite, even as written")

    def run(self, index: int, variant: Variant | None) -> Output:
        """With no variant, it runs as written."""
        self._starts[index].restore()
        arguments = pytree.tree_map_only(Tensor, torch.clone, dict(self._requests[index]))  # a call may write to them
        token, start = current_trial.set(variant), time.perf_counter()
        try:
            with torch.no_grad(), running_as_written(variant is None):
                output = Output.of(self._pipe(**arguments))
        finally:
            current_trial.reset(token)
        self.runs, self.seconds = self.runs + 1, time.perf_counter() - start
        self._on_run()
        return output
