"""The state of one optimized model."""

import warnings
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from rewriter.capture.glue import mark_steps
from rewriter.capture.region import Region
from rewriter.capture.regions import EXTRA, GLUE, Part, split
from rewriter.capture.tracer import Tracer
from rewriter.engine.log import Fallback
from rewriter.errors import RewriteError, RewriteWarning
from rewriter.options import Culprit, Options

SESSION = "_rewriter_session"  # the attribute of an optimized model that holds it
# These say what the user's call or machine rules out, not that something has gone wrong.
_NEVER_RAISED = ("gradients", "traced", "choice", "aliases")


class Session:
    def __init__(self, model: nn.Module, options: Options, parts: Sequence[Part] | None = None) -> None:
        parts = split(model) if parts is None else parts
        self.model = model
        self.options = options
        self.glue = [part.path for part in parts if part.role == GLUE]
        self.regions = [Region(self, path, module, role == EXTRA) for path, module, role in parts if role != GLUE]
        self._hooks: list[RemovableHandle] = []
        self._start()

    def _start(self) -> None:
        self._tracers: dict[type, Tracer] = {}
        self._warned: set[str] = set()
        self._faults: dict[type, dict[Culprit, str]] = {}
        # Dynamo keeps what it has compiled, and the weights that it was compiled with, until it is told to forget.
        weakref.finalize(self, _close, self._tracers).atexit = False

    @classmethod
    def of_lone(cls, region: Region, options: Options) -> "Session":
        """For a block that was copied without its model."""
        session = region.session = cls(region.module, options, parts=[])
        region.path, session.regions = "", [region]
        vars(region.module).setdefault(SESSION, session)
        return session

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("model", "options", "glue", "regions", "_hooks")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_hooks": [], **state})
        self._start()  # a copy compiles for itself
        for region in self.regions:
            region.session, region.adopt = self, partial(Session.of_lone, options=self.options)

    def install(self) -> None:
        for region in self.regions:
            region.install()
        self._mark_steps()

    def _mark_steps(self) -> None:
        if not self._hooks:
            glue = (module for path, module in self.model.named_modules() if path in self.glue)
            self._hooks = [hook for module in glue for hook in mark_steps(module)]

    def uninstall(self) -> None:
        for region in self.regions:
            region.uninstall()
        while self._hooks:
            self._hooks.pop().remove()
        _close(self._tracers)

    def tracer(self, region: Region) -> Tracer:
        kind = type(region.module)
        if kind not in self._tracers and self.glue:
            self._mark_steps()  # for a model that was saved by a release without them
        faults = self._faults.setdefault(kind, {})
        return self._tracers.get(kind) or self._tracers.setdefault(kind, Tracer(self.options, faults))

    def start_afresh(self, region: Region) -> None:
        """Drops the graphs of the region and its like, so that their next call compiles."""
        if tracer := self._tracers.pop(type(region.module), None):
            tracer.close()

    def fall_back(self, region: Region, fallback: Fallback) -> None:
        """Logs it, and warns once for each kind: sixty blocks with one fault are one warning."""
        region.log.fallbacks[fallback] = None
        if self.options.preview:
            return
        message = f"{region.path or type(self.model).__name__}: {fallback.reason}"
        if self.options.strict and fallback.kind not in _NEVER_RAISED:
            raise RewriteError(message)
        if fallback.kind not in self._warned:
            self._warned.add(fallback.kind)
            warnings.warn(f"rewriter: {message}. See rewriter.report(model).", RewriteWarning, stacklevel=2)


def _close(tracers: dict[type, Tracer]) -> None:
    while tracers:
        tracers.popitem()[1].close()
