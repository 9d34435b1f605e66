"""What the regions of one model share: the options, a tracer for each class of region, and the warnings given."""

import warnings
import weakref
from collections.abc import Callable

from torch import nn

from rewriter.capture.backend import Workshop
from rewriter.capture.sharing import SharedGraphs
from rewriter.capture.stock import Stock
from rewriter.capture.tracer import Tracer
from rewriter.eight_bit.switchboard import Switchboard
from rewriter.errors import RewriteError, RewriteWarning
from rewriter.options import HOST, Options
from rewriter.plan.graph import Fallback

# These say what the user's call or machine rules out, not that something has gone wrong.
_RULED_OUT = ("gradients", "traced", "choice", "aliases", "late", "stale", "precision")
_NEVER_RAISED = (*_RULED_OUT, "slower", "tuning", "replay", "slower replay")  # the others cost only speed


class Compiler:
    def __init__(self, options: Options, has_steps: bool = False, prepare: Callable[[], None] | None = None) -> None:
        self.options = options
        self.has_steps = has_steps  # some module calls the blocks, and may give them the same arguments
        self.prepare = prepare  # the session's, called before a trace; a block that was copied alone has none
        self.stock = Stock(options)
        self.switchboard = None
        if options.precision:
            has_budget = options.max_error is not None
            hosts = options.originals == HOST and options.is_for_real and prepare is not None
            self.switchboard = Switchboard(options.precision, has_budget, hosts, options.equipment)
        self.tracers: dict[type, Tracer] = {}
        self._warned: set[str] = set()
        # Dynamo keeps what it has compiled, and the weights that it was compiled with, until it is told to forget.
        weakref.finalize(self, _close, self.tracers).atexit = False

    def tracer(self, module: nn.Module) -> Tracer:
        if (kind := type(module)) not in self.tracers:
            if self.prepare:
                self.prepare()
            self.tracers.setdefault(kind, Tracer(Workshop(self.options, SharedGraphs(kind, self.options)), self.stock))
        return self.tracers[kind]

    def close(self) -> None:
        _close(self.tracers)

    def warn(self, where: str, fallback: Fallback) -> None:
        """Once for each kind: sixty blocks with one fault are one warning."""
        if self.options.preview:
            return
        if self.options.strict and fallback.kind not in _NEVER_RAISED:
            raise RewriteError(f"{where}: {fallback.reason}")
        if fallback.kind not in self._warned:
            self._warned.add(fallback.kind)
            message = f"rewriter: {where}: {fallback.reason}. See rewriter.report(model)."
            warnings.warn(message, RewriteWarning, stacklevel=3)


def _close(tracers: dict[type, Tracer]) -> None:
    while tracers:
        tracers.popitem()[1].start_afresh("")
