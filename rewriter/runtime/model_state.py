"""What the regions of one model share: the options, a tracer for each class, the counters and the warnings."""

import warnings
import weakref
from collections import defaultdict
from functools import partial

from torch import nn

from rewriter._torch.modules import written_class
from rewriter.cache.artifacts import Cache
from rewriter.errors import RewriteError, RewriteWarning
from rewriter.frontend.call import CompileContext
from rewriter.frontend.tracer import Tracer
from rewriter.lossy.switches import Switches
from rewriter.options import HOST, Options
from rewriter.parallel.calls import Parallel
from rewriter.parallel.preview import Preview
from rewriter.plan.fallback import MOST_CAUSES, Fallback, Kind, Trait
from rewriter.runtime.counters import Counters


class ModelState:
    def __init__(self, options: Options, is_lone: bool = False) -> None:
        self.options = options
        self.is_lone = is_lone  # it is that of a block which was copied without its model
        self.cache = Cache(options)
        self._warned: defaultdict[Kind, set[object]] = defaultdict(set)  # the causes
        self.switches = None
        if options.precision:
            has_budget = options.max_error is not None
            hosts = options.originals == HOST and options.is_for_real and not is_lone
            self.switches = Switches(options.precision, has_budget, hosts, options.kernels_on)
        self.parallel: Parallel | None = None
        if options.team:
            self.parallel = Parallel(options.team, self.switches, partial(_warn_of_no_split, self.cache, self._warned))
        elif options.rank_count > 1:
            self.parallel = Preview(options.rank_count)
        self.tracers: dict[type, Tracer] = {}
        self.counters = Counters()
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
        """Once for each cause: sixty blocks with one fault are one warning."""
        kind = fallback.kind
        if self.options.preview or Trait.QUIET in kind.traits:
            return
        if self.options.strict and Trait.FAULT in kind.traits and not is_expected:
            raise RewriteError(_in_words(where, fallback))
        if fallback.cause not in (warned := self._warned[kind]) and len(warned) < MOST_CAUSES:
            warned.add(fallback.cause)
            warnings.warn(f"rewriter: {_in_words(where, fallback)} See rewriter.report(model).", RewriteWarning, 3)


def _warn_of_no_split(cache: Cache, warned: defaultdict[Kind, set[object]]) -> None:
    """A block without attention is worth no warning, unless that leaves nothing to split."""
    if not (any(warned.values()) or any(x.graph.plan.split for x in cache.artifacts())):
        warned[Kind.WHOLE].add(None)
        warnings.warn("rewriter: no block's tokens are split. See rewriter.report(model).", RewriteWarning, 2)


def _in_words(where: str, fallback: Fallback) -> str:
    return f"{where}: {fallback.reason}. {fallback.advice or fallback.kind.advice}".rstrip()


def _close(tracers: dict[type, Tracer]) -> None:
    while tracers:
        tracers.popitem()[1].start_afresh("")
