"""The state of one optimized model."""

import warnings
from typing import Any

from torch import nn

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
        self._tracers: dict[type, Tracer] = {}
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tracers": {}, "_warned": set()}  # a copy compiles for itself

    def install(self) -> None:
        for region in self.regions:
            region.install()

    def uninstall(self) -> None:
        for region in self.regions:
            region.uninstall()
        while self._tracers:
            self._tracers.popitem()[1].close()

    def tracer(self, region: Region) -> Tracer:
        kind = type(region.module)
        return self._tracers.get(kind) or self._tracers.setdefault(kind, Tracer(self.options))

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
