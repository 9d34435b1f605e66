"""The one wrapper of a whole call: of the model, or of a part of it that calls blocks."""

import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rewriter._torch.dispatch import dispatch_modes
from rewriter._torch.frames import is_forced_eager
from rewriter._torch.modules import CALL_IMPL
from rewriter.frontend.glue import Recording, is_intercepted, unrecorded
from rewriter.lossy.controller import Controller
from rewriter.numerics.dry_run import dry_run
from rewriter.numerics.tolerance import tensors_in
from rewriter.parallel.calls import Parallel
from rewriter.runtime.region import Region, is_running_as_written, running_as_written
from rewriter.runtime.stand_in import StandIn, stand_ins
from rewriter.stored.pickles import saved_as


class ModelCall(StandIn):
    """It records the first whole call, hands lossy calls to their controller, and keeps the ranks together.

    With only the recording to make, for the report's near misses, it leaves `forward` the user's own, and goes after
    that call. Hooks would not do, since none of them hears of an interrupt, and the recording would stay on.
    """

    def __init__(self, module: nn.Module, method: str, regions: Sequence[Region] = (), **jobs: Any) -> None:
        super().__init__(module)
        self.method = method
        self.attach(regions, **jobs)

    def attach(
        self,
        regions: Sequence[Region],
        recording: Recording | None = None,
        controller: Controller | None = None,
        parallel: Parallel | None = None,
    ) -> None:
        self._recording, self._controller, self._parallel, self._regions = recording, controller, parallel, regions
        self._is_recording = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Its session attaches the rest again."""
        if self.method == CALL_IMPL:
            return getattr, (self.module, self.method)
        return saved_as("overseer", {name: vars(self)[name] for name in ("module", "wrapped", "installed")})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.call_original(args, kwargs)
        if of_a_copy := self.of_a_copy(sys._getframe(1)):
            return of_a_copy(*args, **kwargs)
        forward = self.wrapped if isinstance(self.wrapped, Region) and self.wrapped in self._regions else self.original
        if is_running_as_written():
            return forward(*args, **kwargs)
        if not self._parallel or not self._is_in_charge():
            return self._controlled(forward, args, kwargs)
        if self._controller:  # each pass that it makes is a call too
            forward = partial(self._on_all_ranks, self._parallel, forward)
        return self._parallel.call(self.module, partial(self._controlled, forward, args, kwargs), args, kwargs)

    def _on_all_ranks(self, parallel: Parallel, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return parallel.call(self.module, partial(forward, *args, **kwargs), args, kwargs)

    def _controlled(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not (self._controller and self._is_in_charge() and self._may_be_lossy(self._controller)):
            return self._recorded(forward, args, kwargs)
        run, rehearse = (partial(method, forward, args, kwargs) for method in (self._recorded, self._rehearse))
        return self._controller.call(args, kwargs, run, rehearse)

    def _recorded(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        recording = self._recording
        if not recording or is_intercepted() or is_forced_eager() or not self._is_recording.acquire(blocking=False):
            return forward(*args, **kwargs)
        try:
            # An outer module's recording has this call too, and a loaded file has what was found.
            if dispatch_modes() or not self.installed or recording.found or recording.is_complete:
                result = forward(*args, **kwargs)
            else:
                recording.start_afresh()
                result = recording.run(forward, *args, **kwargs)
                recording.is_complete = True
            if self.method == CALL_IMPL:
                self.uninstall()
            else:
                self._recording = None
            return result
        finally:
            self._is_recording.release()

    def _is_in_charge(self) -> bool:
        """Not so while another session looks at the model."""
        standing = [x for region in self._regions[:1] for x in stand_ins(region.module) if isinstance(x, Region)]
        return self.installed and all(x.shared is self._regions[0].shared for x in standing)

    def _may_be_lossy(self, controller: Controller) -> bool:
        """Not so within a call that already has a setting."""
        if controller.knobs and controller.knobs.setting:
            return False
        return not (torch.is_grad_enabled() and any(x.requires_grad for x in self.module.parameters()))

    def _rehearse(self, forward: Callable[..., Any], args: Any, kwargs: Any, as_written: bool) -> list[Tensor]:
        with unrecorded(), running_as_written(as_written), dry_run(self.module, args, kwargs) as (args, kwargs):
            return [x.clone() for x in tensors_in(forward(*args, **kwargs))]
