"""The state of one optimized model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from rewriter.frontend.glue import Recording, Watcher
from rewriter.frontend.split import BLOCK, CALLER, OTHER, split
from rewriter.options import Options
from rewriter.plan.model import ModelPlan
from rewriter.runtime.compiler import Compiler
from rewriter.runtime.model_call import Overseer
from rewriter.runtime.region import Region
from rewriter.runtime.survey import survey
from rewriter.stored.pickles import saved_as, session_state


class Session:
    def __init__(self, model: nn.Module, options: Options) -> None:
        parts = split(model, options.regions)
        self.model = model
        self.callers = {part.path: Recording() for part in parts if part.role == CALLER}
        self._watchers = [Watcher(part.module, self.callers[part.path]) for part in parts if part.role == CALLER]
        self.compiler = Compiler(options)
        self.regions = [Region(self.compiler, *x[:2], x.role == BLOCK) for x in parts if x.role in (BLOCK, OTHER)]
        self.overseer = Overseer(model) if options.precision else None
        if self.overseer:
            self.overseer.start(self.compiler, self.regions)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: vars(self)[name] for name in ("model", "regions", "overseer")}
        state["precision"] = self.overseer and self.overseer.state()
        state["hosted"] = list(board.hosted.homes.items()) if (board := self.compiler.switchboard) else []
        return saved_as("session", {**state, "callers": list(self.callers), "options": self.compiler.options})

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = session_state(state)
        self.model, self.regions, self._watchers = state["model"], state["regions"], []
        self.callers = {path: Recording() for path in state["callers"]}
        self.compiler = Compiler(state["options"])  # a copy traces for itself
        for region in self.regions:
            region.compiler = self.compiler
        self.overseer = state.get("overseer")
        if self.overseer:
            self.overseer.start(self.compiler, self.regions, state["precision"])
        if board := self.compiler.switchboard:
            board.hosted.homes = dict(state["hosted"])

    def plan(self) -> ModelPlan:
        return survey(self.model, self.compiler.options, self.regions, self.callers, self.overseer)

    def install(self) -> None:
        for region in self.regions:
            region.install()
        if self.overseer:
            self.overseer.install()
        for watcher in self._watchers:
            watcher.install()

    def uninstall(self) -> None:
        self.step_aside()
        self.compiler.close()
        if board := self.compiler.switchboard:
            board.hosted.bring_back(self.model)

    def step_aside(self) -> None:
        """The model is as it was, but the graphs are kept for the next `install`."""
        for stand_in in filter(None, [self.overseer, *self.regions, *self._watchers]):
            stand_in.uninstall()


@contextmanager
def watching(module: nn.Module, options: Options) -> Iterator[Session]:
    """The module is optimized in here, and afterwards as it was."""
    session = Session(module, options)
    try:
        session.install()
        yield session
    finally:
        session.uninstall()
