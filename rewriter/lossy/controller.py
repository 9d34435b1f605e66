"""Runs before each call of a model that has knobs: it notices new weights, and checks the budget when that is due."""

import json
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

import rewriter
from rewriter.cache.disk import digest, get_all, put
from rewriter.errors import RewriteError, summary
from rewriter.lossy import budget
from rewriter.lossy.budget import Knobs, Setting
from rewriter.lossy.weights import fingerprint, writes_to
from rewriter.numerics.tolerance import error
from rewriter.plan.fallback import Fallback, Kind
from rewriter.plan.precision import Budget

if TYPE_CHECKING:
    from rewriter.options import Options

CHECKED_CALLS = (1, 2, 5, 12, 25, 50)  # a denoiser's inputs change over its steps
_MOST_CHECKS = 16  # for one set of weights
_GROWTH = 4  # a call this many times as large as any before is checked too
_CHOICES = "precision"  # their name in the cache
log = logging.getLogger("rewriter")
Rehearse = Callable[[bool], list[Tensor]]  # the call's outputs, optionally of the model as written; it leaves no trace


class Controller:
    def __init__(
        self,
        model: nn.Module,
        knobs: Knobs,
        options: "Options",
        warn: Callable[[str, Fallback], None],
        stored: Any = None,
    ) -> None:
        """`stored` is an earlier `state`, which counts if the weights turn out to be the same."""
        self.knobs, self._model, self._options, self._warn, self._stored = knobs, model, options, warn, stored
        self.fallback: Fallback | None = None
        self.budget = None if options.max_error is None else Budget(options.max_error, None, 0, 0)
        self._weights = ""  # their fingerprint
        self._calls = self._checks = self._size = 0
        self._writes: object = None
        self._idle: set[object] = set()  # the kinds of call that meet no knob
        self._is_warming_up = True
        self._lock = threading.Lock()

    def state(self) -> Mapping[str, Any] | None:
        return {**self.knobs.state(), "for": self._identity(self._weights)} if self._weights else self._stored

    def take_up(self, stored: Mapping[str, Any] | None) -> None:
        """So that a report shows the choices before the first call, which looks at the weights again."""
        self._stored = stored
        self._adopt_stored(fingerprint(self._model.named_parameters()))

    def _adopt_stored(self, weights: str) -> bool:
        if fits := bool(self._stored) and self._stored["for"] == self._identity(weights):
            self.knobs.adopt(self._stored, self._model)
        return fits

    def _identity(self, weights: str) -> str:
        return digest(weights, self._options.precision, self._options.max_error)  # stored choices hold this

    @contextmanager
    def around_a_call(self, tensors: Sequence[Tensor], rehearse: Rehearse) -> Iterator[None]:
        with self.knobs.under(Setting(self.knobs.is_on, is_a_trial=False)):
            with self._lock:
                key = None
                if is_new := self._is_new(tensors):
                    self._calls = self._checks = self._size = 0
                    key = self._recall(tensors)
                self._check_if_due(tensors, rehearse, is_new)
            yield
        if key and not self.fallback:
            put(_CHOICES, key, digest(), json.dumps(self.state()).encode())

    def _is_new(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the weights are others, or all that was measured so far came of a warm-up on constants."""
        writes, earlier = self.budget and writes_to(self._model.named_parameters()), self._writes
        self._writes, is_new = writes, self.knobs.forget_changed() or not self._weights or writes != earlier
        if self._is_warming_up and not _is_constant(tensors):
            self._is_warming_up, is_new = False, True
            self.knobs.forget(self.knobs.known() if self._weights else ())
        return is_new

    def _recall(self, tensors: Sequence[Tensor]) -> str | None:
        """Takes up any earlier choice for these weights. Returns the key under which the new one is to be cached."""
        self._weights = fingerprint(self._model.named_parameters())
        if self._adopt_stored(self._weights) or not self._options.caches:
            return None
        model = fingerprint(self._model.named_buffers()), [type(part).__qualname__ for part in self._model.modules()]
        rest = model, [x.shape for x in tensors], self._is_warming_up
        for text in get_all(_CHOICES, key := digest(rewriter.__version__, self._identity(self._weights), rest)):
            self.knobs.adopt(json.loads(text), self._model)
        return key

    def _check_if_due(self, tensors: Sequence[Tensor], rehearse: Rehearse, is_new: bool) -> None:
        kind = min((x.shape for x in tensors if x.dim() > 1), key=torch.Size.numel, default=None)
        if not self.budget or (kind in self._idle and not is_new):
            return
        size = sum(x.numel() for x in tensors if not isinstance(x, nn.Parameter))
        has_grown = size > _GROWTH * self._size or (self.knobs.has_news and size >= self._size)
        is_due = self._calls + 1 in CHECKED_CALLS or (has_grown and not _has_ranks())
        is_settled = not is_new and ((self.fallback and not _has_ranks()) or not self._options.is_for_real)
        if is_due and not is_settled and self._checks < _MOST_CHECKS:
            has_knobs = self._check(self.budget, rehearse, is_new or has_grown)
            self._checks, self.knobs.has_news = self._checks + 1, False
            if not (has_knobs or _has_ranks()):  # such as one token of a decoder, which does not count
                self._idle.add(kind)
                return
            self._size = max(self._size, size)
        self._calls += 1

    def _check(self, earlier: Budget, rehearse: Rehearse, is_new: bool) -> bool:
        """Returns False if the call meets no knob."""
        passes, most, found = 0, earlier.max_error, None

        def error_with(setting: Setting) -> float:
            nonlocal passes
            passes += 1
            with self.knobs.under(setting):
                return error(rehearse(False), exact)

        exact = rehearse(True)  # if the inputs are at fault, this raises the model's own error
        try:
            if not exact:
                raise ValueError("the model's output holds no tensor")
            found = budget.fit(self.knobs, most, error_with, is_new)
            reason = f"no choice of linears fits max_error={most}" if found.possible and not found.chosen else ""
        except RewriteError:
            raise
        except Exception as failure:
            self.knobs.confirmed, reason = set(), f"the output's error could not be measured ({summary(failure)})"
        while _has_ranks() and passes < budget.MOST_PASSES:  # every rank must call its collectives equally often
            error_with(Setting(None))
        latest = None if reason or not found else found.error if found.possible else earlier.error
        self.budget = Budget(most, latest, earlier.checks + 1, earlier.extra_passes + passes + 1)
        log.info("the output's error is %s, after %d extra passes", latest, passes + 1)
        self.fallback = Fallback(Kind.PRECISION, f"{reason}, so all stay in high precision") if reason else None
        if self.fallback:
            self._warn(type(self._model).__name__, self.fallback)
        return not found or bool(found.possible)


def _is_constant(tensors: Sequence[Tensor]) -> bool:
    """Whether the largest of them is. One of ones may also be a mask, so floats count first."""
    dense = [x for x in tensors if x.layout == torch.strided and x.numel() > 1 and not x.is_meta]
    dense.sort(key=lambda x: (not x.is_floating_point(), -x.numel()))
    return bool(dense) and bool((dense[0] == dense[0].flatten()[0]).all())


def _has_ranks() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
