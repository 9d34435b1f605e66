"""The state of one optimized model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from rewriter.frontend.glue import Recording
from rewriter.frontend.split import BLOCK, CALLER, OTHER, split
from rewriter.lossy.controller import Controller
from rewriter.options import Options
from rewriter.plan.model import ModelPlan
from rewriter.runtime.compiler import Compiler
from rewriter.runtime.model_call import ModelCall
from rewriter.runtime.region import Region
from rewriter.runtime.survey import survey
from rewriter.stored.pickles import saved_as, session_state

_REGIONS = (BLOCK, OTHER)


class Session:
    def __init__(self, model: nn.Module, options: Options) -> None:
        parts = split(model, options.regions)
        self.model, self.compiler = model, Compiler(options)
        self.callers = {part.path: Recording() for part in parts if part.role == CALLER}
        self.regions = [Region(self.compiler, x.path, x.module, x.role == BLOCK) for x in parts if x.role in _REGIONS]
        self.controller = self._new_controller(None)
        self._calls = [
            ModelCall(x.module, self.callers[x.path], None, ()) for x in parts if x.path and x.role == CALLER
        ]
        if self.controller or "" in self.callers:
            self._calls.append(ModelCall(model, self.callers.get(""), self.controller, self.regions))

    def _new_controller(self, stored: Any) -> Controller | None:
        compiler = self.compiler
        if not compiler.switches or compiler.options.preview:
            return None
        return Controller(self.model, compiler.switches, compiler.options, compiler.warn, stored)

    def __reduce__(self) -> tuple[Any, ...]:
        switches, controller = self.compiler.switches, self.controller
        state = {
            "model": self.model,
            "regions": self.regions,
            "overseer": self._calls[-1] if controller else None,
            "precision": controller and controller.state(),
            "hosted": list(switches.hosted.homes.items()) if switches else [],
            "callers": list(self.callers),
            "options": self.compiler.options,
        }
        return saved_as("session", state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = session_state(state)
        self.model, self.regions = state["model"], state["regions"]
        self.callers = {path: Recording() for path in state["callers"]}
        self.compiler = Compiler(state["options"])  # a copy traces for itself
        for region in self.regions:
            region.compiler = self.compiler
        self.controller = self._new_controller(state["precision"])
        self._calls = [state["overseer"]] if state["overseer"] else []
        for call in self._calls:
            call.attach(None, self.controller, self.regions)
        if switches := self.compiler.switches:
            switches.hosted.homes = dict(state["hosted"])

    def plan(self) -> ModelPlan:
        return survey(self.model, self.compiler.options, self.regions, self.callers, self.controller)

    def install(self) -> None:
        for stand_in in (*self.regions, *self._calls):
            stand_in.install()

    def uninstall(self) -> None:
        self.step_aside()
        self.compiler.close()
        if switches := self.compiler.switches:
            switches.hosted.bring_back(self.model)

    def step_aside(self) -> None:
        """The model is as it was, but the graphs are kept for the next `install`."""
        for stand_in in (*self._calls, *self.regions):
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
