"""The state of one optimized model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from rewriter._torch.modules import CALL_IMPL, is_compiled
from rewriter.frontend.glue import Recording
from rewriter.frontend.split import BLOCK, CALLER, OTHER, split
from rewriter.lossy.controller import Controller
from rewriter.options import Options
from rewriter.parallel.calls import refuse_other_splits
from rewriter.plan.fallback import Fallback, Kind
from rewriter.plan.model import ModelPlan, Part
from rewriter.runtime.model_call import ModelCall
from rewriter.runtime.model_state import ModelState
from rewriter.runtime.region import Region
from rewriter.runtime.stand_in import stand_ins
from rewriter.runtime.survey import survey
from rewriter.stored.pickles import saved_as, session_state

_REGIONS = (BLOCK, OTHER)
_REPLACED = Fallback(Kind.REPLACED, "its `forward` was replaced or compiled after `calibrate`, so no step is skipped")


class Session:
    def __init__(self, model: nn.Module, options: Options, choice: Any = None) -> None:
        """`choice` is a controller's state. With any, even an empty one, the model gets a controller."""
        if options.rank_count > 1:
            refuse_other_splits(model)
        parts = split(model, options.regions)
        self.model, self.shared = model, ModelState(options)
        self.callers = {part.path: Recording() for part in parts if part.role == CALLER}
        self.regions = [Region(self.shared, x.path, x.module, x.role == BLOCK) for x in parts if x.role in _REGIONS]
        self.controller = self._new_controller(choice)
        inner = [x for x in parts if x.path and x.role == CALLER]
        self._calls = [ModelCall(x.module, CALL_IMPL, recording=self.callers[x.path]) for x in inner]
        recording, parallel = self.callers.get(""), self.shared.parallel
        if parallel:  # around the model's hooks too, and around any `forward` that an add-on puts in
            self._calls.append(ModelCall(model, CALL_IMPL, self.regions, parallel=parallel))
        if self.controller or parallel:
            jobs = {"recording": recording, "controller": self.controller, "parallel": parallel}
            self._calls.append(ModelCall(model, "forward", self.regions, **jobs))
        elif recording:
            self._calls.append(ModelCall(model, CALL_IMPL, recording=recording))

    def _new_controller(self, stored: Any) -> Controller | None:
        shared = self.shared
        if not (shared.switches or stored is not None) or shared.options.preview:
            return None
        return Controller(self.model, shared.switches, shared.options, shared.warn, stored)

    def __reduce__(self) -> tuple[Any, ...]:
        switches, controller = self.shared.switches, self.controller
        state = {
            "model": self.model,
            "regions": self.regions,
            "overseer": next((x for x in self._calls if x.method == "forward"), None),
            "precision": controller and controller.state(),
            "hosted": list(switches.hosted.homes.items()) if switches else [],
            "callers": list(self.callers),
            "options": self.shared.options,
        }
        return saved_as("session", state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = session_state(state)
        self.model, self.regions = state["model"], state["regions"]
        self.callers = {path: Recording() for path in state["callers"]}
        self.shared = ModelState(state["options"])  # a copy traces for itself
        for region in self.regions:
            region.shared = self.shared
        self.controller = self._new_controller(state["precision"])
        self._calls = [state["overseer"]] if state["overseer"] else []
        for call in self._calls:
            call.attach(self.regions, controller=self.controller, parallel=self.shared.parallel)
        if switches := self.shared.switches:
            switches.hosted.homes = dict(state["hosted"])

    def plan(self) -> ModelPlan:
        plan = survey(self.model, self.shared.options, self.regions, self.callers)
        if parallel := self.shared.parallel:
            plan = replace(plan, ranks=parallel.ranks, gathers=list(parallel.gathers))
        if not (controller := self.controller):
            return plan
        fallbacks, forward = controller.fallbacks, vars(self.model).get("forward")
        is_reached = self._calls[-1] in stand_ins(self.model) or (forward is not None and forward is controller.caller)
        if controller.skipper and self._calls[-1].installed and (not is_reached or is_compiled(self.model)):
            fallbacks.append(_REPLACED)
        parts = [*plan.parts, *([Part("", fallbacks=fallbacks)] if fallbacks else [])]
        return replace(plan, parts=parts, budget=controller.budget, calibration=controller.result)

    def install(self) -> None:
        for stand_in in (*self.regions, *self._calls):
            stand_in.install()

    def uninstall(self) -> None:
        self.step_aside()
        self.shared.close()
        if switches := self.shared.switches:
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
