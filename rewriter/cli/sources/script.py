"""Runs an inference script up to its first call of its model, and takes the model and the inputs from that call."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from rewriter.api import find_matches
from rewriter.cli.sources import model_file
from rewriter.cli.sources.call_stack import CallStack
from rewriter.cli.sources.errors import without_logs
from rewriter.cli.sources.loaded_model import LoadedModel
from rewriter.cli.sources.python_file import PythonFile
from rewriter.errors import RewriteError
from rewriter.numerics.dry_run import copied


class Stop(BaseException):
    """Not an Exception, so that the script's `except Exception` lets it through."""


def load(path: Path, wanted: str | None, args: Sequence[str]) -> LoadedModel:
    file = PythonFile(path)
    watcher = Watcher(file, wanted)
    with file.environment(args, as_main=True):
        try:
            with watcher.watching():
                file.run()
        except (Stop, Exception, SystemExit) as error:
            # Once it is stopped, what the script's handlers raise does not matter.
            has_finished = isinstance(error, SystemExit) and not error.code and watcher.seen
            if not (watcher.outcome or has_finished):
                raise
        if isinstance(watcher.outcome, Exception):
            raise watcher.outcome
        if watcher.outcome:
            return watcher.outcome
        if not wanted and model_file.NAMES.issubset(vars(file.module)):  # as by `from common import *`
            return model_file.offered_by(file)
    if watcher.best_candidate:
        return replace(watcher.best_candidate, files=file.files())
    raise RewriteError(nothing_taken(wanted, watcher.seen))


def nothing_taken(wanted: str | None, seen: Sequence[str]) -> str:
    if not seen:
        return "it calls no torch.nn.Module, and does not define both `model` and `example_inputs`"
    sought = f"named {wanted!r}" if wanted else "that is a denoiser or holds a match, so pick one with --module"
    return f"it calls no module {sought}; it calls: {'; '.join(dict.fromkeys(seen))}"


class Watcher:
    def __init__(self, file: PythonFile, wanted: str | None) -> None:
        self.file = file
        self.wanted = wanted
        self.outcome: LoadedModel | Exception | None = None
        self.seen: list[str] = []  # the outermost modules that were passed over
        self.best_candidate: LoadedModel | None = None  # among those, for a script in which nothing matches
        self._best_merit = -1, -1
        self._judged: dict[int, nn.Module] = {}  # holding a module keeps its id from being reused
        self._watch = ExitStack()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with warnings.catch_warnings(), self._watch:
            warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
            self._start_watching()
            yield

    def _start_watching(self) -> None:
        """The script's own `torch.compile` does nothing meanwhile: compiled code would skip or trace the hook."""
        self._watch.enter_context(torch.compiler.set_stance("force_eager"))
        self._watch.enter_context(register_module_forward_pre_hook(self._before_call))

    def stop_watching(self) -> None:
        self._watch.close()

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self.stop_watching()
        try:
            with torch.compiler.set_stance("default"), self.file.named(self.file.name), without_logs():
                yield
        finally:
            self._start_watching()

    def _before_call(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self.outcome is None and id(module) not in self._judged:
            try:
                self.outcome = self._judge(module, CallStack(inspect.currentframe(), self.file.path))
            except (RewriteError, ValueError) as error:  # the script may not swallow a wrong option
                self.outcome = error
        if self.outcome is not None:  # also at each later call, in case a bare `except` swallowed it
            raise Stop

    def _judge(self, module: nn.Module, stack: CallStack) -> LoadedModel | None:
        is_chosen = (self.wanted or stack.is_outermost) and self._is_chosen(module, stack)
        return self._take(module, stack) if is_chosen else None

    def _is_chosen(self, module: nn.Module, stack: CallStack) -> bool:
        self._judged[id(module)] = module
        if self.wanted:
            is_chosen = any(f".{name}".endswith(f".{self.wanted}") for name in stack.names())
        elif denoisers := stack.denoisers():
            parts = [*module.modules(), stack.bypassed_module()]
            if not (is_chosen := any(x is not None and x in parts for x in denoisers)):
                self._consider(module, stack, 0, "The script never calls its denoiser")
        else:
            with self._paused():
                report = find_matches(model_file.as_written(module), *copied(stack.inputs))
            if not (is_chosen := bool(report.counts)):
                self._consider(module, stack, len(report.near_misses), "No module that the script calls holds a match")
        if not is_chosen and stack.is_outermost:
            self.seen.append(stack.label())
        if is_chosen and not self.wanted and (owner := stack.bypassed_module()) is not None:
            raise RewriteError(
                f"it calls {type(owner).__name__}.forward directly, which hides the inputs; "
                "write `model(...)` for `model.forward(...)`, or pick a part with --module"
            )
        return is_chosen

    def _consider(self, module: nn.Module, stack: CallStack, near_misses: int, remark: str) -> None:
        merit = near_misses, sum(x.numel() for x in module.parameters() if not nn.parameter.is_lazy(x))
        if merit > self._best_merit:
            why = "has the most near misses" if near_misses else "is the largest"
            self._best_merit, self.best_candidate = merit, self._take(module, stack, f". {remark}, and this one {why}")

    def _take(self, module: nn.Module, stack: CallStack, remark: str = "") -> LoadedModel:
        origin = f"Took {stack.label()} from its call at {stack.place()}{remark}"
        model, (args, kwargs) = model_file.as_written(module), copied(stack.inputs)
        return LoadedModel(model, args, kwargs, autocast=_autocast(), files=self.file.files(), origin=origin)


def _autocast() -> Any:
    """Makes the autocast that is in force now."""
    accelerator = torch.accelerator.current_accelerator()
    for device in [accelerator.type, "cpu"] if accelerator else ["cpu"]:
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            return partial(torch.autocast, device, torch.get_autocast_dtype(device))
    return nullcontext
