"""What the regions of one model share: the options, a tracer for each class of region, and the warnings given."""

import warnings
import weakref

from torch import nn

from rewriter._torch.modules import written_class
from rewriter.cache.artifacts import Cache
from rewriter.errors import RewriteError, RewriteWarning
from rewriter.frontend.call import CompileContext
from rewriter.frontend.tracer import Tracer
from rewriter.lossy.switches import Switches
from rewriter.options import HOST, Options
from rewriter.plan.fallback import Fallback, Trait


class ModelState:
    def __init__(self, options: Options, is_lone: bool = False) -> None:
        self.options = options
        self.is_lone = is_lone  # it is that of a block which was copied without its model
        self.cache = Cache(options)
        self.switches = None
        if options.precision:
            has_budget = options.max_error is not None
            hosts = options.originals == HOST and options.is_for_real and not is_lone
            self.switches = Switches(options.precision, has_budget, hosts, options.kernels_on)
        self.tracers: dict[type, Tracer] = {}
        self._warned: set[str] = set()
        # Dynamo keeps what it has compiled, and the weights that it was compiled with, until it is told to forget.
        weakref.finalize(self, _close, self.tracers).atexit = False

    def tracer(self, module: nn.Module) -> Tracer:
        if (kind := written_class(type(module))) not in self.tracers:
            self.tracers.setdefault(kind, Tracer(CompileContext(self.options, self.cache, self.switches)))
        return self.tracers[kind]

    def close(self) -> None:
        _close(self.tracers)
        self.cache.close()

    def warn(self, where: str, fallback: Fallback, is_expected: bool = False) -> None:
        """Once for each kind: sixty blocks with one fault are one warning."""
        if self.options.preview or Trait.QUIET in fallback.kind.traits:
            return
        if self.options.strict and Trait.FAULT in fallback.kind.traits and not is_expected:
            raise RewriteError(f"{where}: {fallback.reason}")
        if fallback.kind not in self._warned:
            self._warned.add(fallback.kind)
            message = f"rewriter: {where}: {fallback.reason}. See rewriter.report(model)."
            warnings.warn(message, RewriteWarning, stacklevel=3)


def _close(tracers: dict[type, Tracer]) -> None:
    while tracers:
        tracers.popitem()[1].start_afresh("")
