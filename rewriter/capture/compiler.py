"""What the regions of one model share: the options, a tracer for each class of region, and the warnings given."""

import warnings
import weakref
from collections.abc import Callable

from torch import nn

from rewriter.capture.tracer import Tracer
from rewriter.errors import RewriteError, RewriteWarning
from rewriter.measure.blame import Culprit
from rewriter.options import Options
from rewriter.plan.graph import Fallback

# These say what the user's call or machine rules out, not that something has gone wrong.
_NEVER_RAISED = ("gradients", "traced", "choice", "aliases", "slower")
_Tracers = dict[tuple[type, int], Tracer]  # by class, and by the least size of their calls


class Compiler:
    def __init__(self, options: Options, has_steps: bool = False, prepare: Callable[[], None] | None = None) -> None:
        self.options = options
        self.has_steps = has_steps  # some module calls the blocks, and may give them the same arguments
        self.prepare = prepare  # the session's, called before a trace; a block that was copied alone has none
        self._tracers: _Tracers = {}
        self._bounds: dict[type, list[int]] = {}  # the sizes from which calls have a tracer of their own
        self._faults: dict[type, dict[Culprit, str]] = {}
        self._warned: set[str] = set()
        # Dynamo keeps what it has compiled, and the weights that it was compiled with, until it is told to forget.
        weakref.finalize(self, _close, self._tracers).atexit = False

    def tracer(self, module: nn.Module, size: int) -> Tracer:
        kind = type(module)
        key = kind, max((bound for bound in self._bounds.get(kind, ()) if bound <= size), default=0)
        if key not in self._tracers and self.prepare:
            self.prepare()
        faults = self._faults.setdefault(kind, {})
        return self._tracers.get(key) or self._tracers.setdefault(key, Tracer(self.options, faults))

    def set_apart(self, module: nn.Module, size: int) -> None:
        """Calls of the module and its like get new graphs from this size on. Smaller calls keep theirs."""
        self._bounds.setdefault(type(module), []).append(size)

    def start_afresh(self, module: nn.Module) -> None:
        """Drops the graphs of the module and its like, so that their next call compiles."""
        _close({key: self._tracers.pop(key) for key in list(self._tracers) if key[0] is type(module)})

    def close(self) -> None:
        _close(self._tracers)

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


def _close(tracers: _Tracers) -> None:
    while tracers:
        tracers.popitem()[1].close()
