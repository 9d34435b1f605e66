"""The state of one optimized model."""

import warnings
from typing import Any

from torch import nn

from rewriter.capture.glue import Glue
from rewriter.capture.region import Region
from rewriter.capture.regions import EXTRA, GLUE, split
from rewriter.capture.tracer import Tracer
from rewriter.engine.log import Fallback
from rewriter.errors import RewriteError, RewriteWarning
from rewriter.options import Options


class Session:
    def __init__(self, model: nn.Module, options: Options) -> None:
        parts = split(model)
        self.model = model
        self.options = options
        self.glue = [part.path for part in parts if part.role == GLUE]
        self.regions = [Region(self, path, module, role == EXTRA) for path, module, role in parts if role != GLUE]
        self._glue = [Glue(part.module) for part in parts if part.role == GLUE]
        self._tracers: dict[type, Tracer] = {}
        self._warned: set[str] = set()
        self._failed_kernels: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tracers": {}, "_warned": set(), "_failed_kernels": {}}  # a copy compiles for itself

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_glue": [], "_failed_kernels": {}, **state})
        if self.glue and not self._glue and type(self.model).forward is not nn.Module.forward:  # saved without them
            self._glue = [Glue(self.model)]
            self._glue[0].install()

    def install(self) -> None:
        for stand_in in (*self.regions, *self._glue):
            stand_in.install()

    def uninstall(self) -> None:
        for stand_in in (*self.regions, *self._glue):
            stand_in.uninstall()
        while self._tracers:
            self._tracers.popitem()[1].close()

    def tracer(self, region: Region) -> Tracer:
        kind = type(region.module)
        return self._tracers.get(kind) or self._tracers.setdefault(kind, Tracer(self.options, self._failed_kernels))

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
        if self.options.strict and fallback.kind not in ("gradients", "traced"):
            raise RewriteError(message)
        if fallback.kind not in self._warned:
            self._warned.add(fallback.kind)
            warnings.warn(f"rewriter: {message}. See rewriter.report(model).", RewriteWarning, stacklevel=2)
