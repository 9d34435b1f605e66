"""Runs a warm-up script to its end, and has its pipeline or model prepared just before that is first called."""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rewriter._torch.modules import uncompiled, unwrapped
from rewriter.cli.sources import model_file
from rewriter.cli.sources.call_stack import CallStack
from rewriter.cli.sources.loaded_model import LoadedModel
from rewriter.cli.sources.python_file import PythonFile
from rewriter.cli.sources.script import Stop, Watcher, nothing_taken
from rewriter.errors import RewriteError
from rewriter.frontend.components import Components, components_of, is_denoiser
from rewriter.numerics.dry_run import dry_run
from rewriter.runtime.stand_in import SESSION, stand_ins

Prepare = Callable[[Components, Collection[str]], None]  # it also gets the names of those that the user means


@contextmanager
def warmed_up(
    path: Path, wanted: str | None, args: Sequence[str], prepare: Prepare
) -> Iterator["WarmUp | LoadedModel"]:
    """The body runs in the script's environment. If that turns out to be a model file, its call is yet to come."""
    file = PythonFile(path)
    warm_up = WarmUp(file, wanted, prepare)
    with file.environment(args, as_main=True):
        try:
            with warm_up.hooks, warm_up.watching():
                file.run()
        except (Stop, Exception, SystemExit) as error:
            if not (warm_up.outcome or (isinstance(error, SystemExit) and not error.code)):
                raise
        if isinstance(warm_up.outcome, Exception):
            raise warm_up.outcome
        if warm_up.components:
            yield warm_up
        elif not wanted and model_file.NAMES.issubset(vars(file.module)):
            yield model_file.offered_by(file)
        else:
            raise RewriteError(nothing_taken(wanted, warm_up.seen))


class WarmUp(Watcher):
    def __init__(self, file: PythonFile, wanted: str | None, prepare: Prepare) -> None:
        super().__init__(file, wanted)
        self.components: Components = {}
        self.meant: list[str] = []  # the denoisers, or what the script or --module has chosen
        self.origin, self.hooks = "", ExitStack()
        self._prepare = prepare
        self._sessions: dict[str, object] = {}  # of the components, once prepared
        self._pending: Callable[[], None] | None = None

    @property
    def files(self) -> list[Path]:
        return self.file.files()

    def _judge(self, module: nn.Module, stack: CallStack) -> LoadedModel | None:
        if not self._pending and (self.wanted or stack.is_outermost):
            is_plain_to_see = not self.wanted and (SESSION in vars(unwrapped(module)) or stack.pipeline() is not None)
            if is_plain_to_see or self._is_chosen(module, stack):
                self._pending = partial(self._take_over, module, stack)
        if self._pending and unwrapped(module) is module:  # the script's `torch.compile` has let this call through
            self._pending()
        return None

    def _consider(self, module: nn.Module, stack: CallStack, near_misses: int, remark: str) -> None:
        """It would be too late to take it once the script has ended."""

    def _take_over(self, module: nn.Module, stack: CallStack) -> None:
        pipeline = stack.pipeline()
        every = components_of(module if pipeline is None else pipeline)
        if self.wanted:
            every = {name: x for name, x in every.items() if x is module} or {"": module}
        optimized = {name: x for name, x in every.items() if SESSION in vars(unwrapped(x))}
        self.components = {name: _freed(x) for name, x in (optimized or every).items()}
        self.meant = [name for name in self.components if self.wanted or optimized or is_denoiser(name)]
        label = stack.label() if self.wanted or pipeline is None else type(pipeline).__name__
        self.origin = f"Took {label} from its first call at {stack.place()}"
        self.stop_watching()  # no region runs optimized under a hook for all modules
        torch.set_grad_enabled(False)
        self._prepare_for(unwrapped(module), self.components, stack.inputs)
        for component in self.components.values():  # a function, which a copy of the model shares
            self.hooks.enter_context(component.register_forward_pre_hook(lambda x, _: self._notice_optimize(x)))

    def _notice_optimize(self, module: nn.Module) -> None:
        """The script may call `optimize` after a first request, and so replace what was prepared."""
        sessions = {name: vars(x).get(SESSION) for name, x in self.components.items()}
        if names := [name for name, x in sessions.items() if x and x is not self._sessions[name]]:
            self.meant += names
            inputs = CallStack(inspect.currentframe(), self.file.path).inputs
            self._prepare_for(module, {name: self.components[name] for name in names}, inputs)

    def _prepare_for(self, called: nn.Module, components: Components, inputs: tuple[Any, Any]) -> None:
        self._prepare(components, self.meant)
        self._sessions |= {name: vars(x).get(SESSION) for name, x in components.items()}
        if stand_ins(called):  # the call that is starting has its `forward` already, and would pass them by
            with dry_run(called, *inputs) as (args, kwargs):
                called(*args, **kwargs)


def _freed(module: nn.Module) -> nn.Module:
    """Of the script's own `torch.compile`, which would compile the original code. The script keeps its wrapper."""
    if (inner := uncompiled(module)) is not module:
        vars(module)["forward"] = inner.__call__
    return inner
