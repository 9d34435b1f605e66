"""Holds one model's lossy choice. That is made once, for one set of weights, and then stays."""

import json
import logging
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

import rewriter
from rewriter._torch import pytree
from rewriter.cache.disk import digest, get_all, put
from rewriter.errors import RewriteError, summary
from rewriter.interrupts import raise_interrupt
from rewriter.lossy import budget
from rewriter.lossy.budget import Knobs, Setting
from rewriter.lossy.identity import adapter_weights, contents, edits, fingerprint
from rewriter.lossy.other_caches import other_cache
from rewriter.lossy.steps import Script, Skipper
from rewriter.lossy.weights import Weights
from rewriter.numerics.liveness import require_live_devices
from rewriter.numerics.tolerance import error
from rewriter.plan.calibration import Calibration
from rewriter.plan.fallback import Fallback, Kind
from rewriter.plan.precision import Budget

if TYPE_CHECKING:
    from rewriter.options import Options

_CHOICES = "precision"  # their name in the cache
_CALIBRATION_VERSION = 1
_MOST_FALLBACKS = 8
_OTHER_WEIGHTS = "its weights or adapters are new and not calibrated, so nothing lossy runs in it"
_WARM_UP_ON_RANKS = (
    "its first call was a warm-up on constants, and several ranks cannot decide later, so all stay in high precision"
)
log = logging.getLogger("rewriter")
Rehearse = Callable[[bool], list[Tensor]]  # the call's outputs, optionally of the model as written; it leaves no trace
Run = Callable[[], Any]


class Trial(Protocol):
    """Takes over the controllers' calls, while a whole request is tried with some setting."""

    def call(self, controller: "Controller", args: Any, kwargs: Any, run: Run) -> Any: ...


class Calibrated(NamedTuple):
    component: str
    result: Calibration
    scripts: Sequence[Script]


current_trial = ContextVar[Trial | None]("trial", default=None)


class Controller:
    def __init__(
        self,
        model: nn.Module,
        knobs: Knobs | None,
        options: "Options",
        warn: Callable[[str, Fallback], None],
        stored: Mapping[str, Any] | None = None,
    ) -> None:
        """`stored` is an earlier `state`, which counts if the weights turn out to be the same."""
        self.knobs, self.model, self._options, self._warn, self._choice = knobs, model, options, warn, stored
        self.budget = None if options.max_error is None else Budget(options.max_error, None, 0, 0)
        self.calibration: Calibration | None = None
        self.skipper: Skipper | None = None
        self.is_frozen = self.awaits_calibration = False
        self.caller: object = None  # what was in the model's `forward` at the latest call
        self._fallbacks: dict[Fallback, None] = {}
        self._fits = False  # the weights are those of the frozen choice
        self._edits: object = None
        self._adapters = Weights()
        self._weights = self._contents = ""
        self._cache_key: str | None = None
        self._idle: set[object] = set()  # the kinds of call that meet no knob
        self._lock = threading.RLock()
        if stored and (calibrated := stored.get("calibrated")):
            self._take_calibration(calibrated)

    @property
    def fallbacks(self) -> list[Fallback]:
        is_for_others = self.is_frozen and self._edits is not None and not self._fits
        return [*self._fallbacks, *([self._other_weights] if is_for_others else [])]

    @property
    def result(self) -> Calibration | None:
        calls = self.skipper.calls if self.skipper else Counter()
        return self.calibration and replace(
            self.calibration, computed_calls=calls["computed"], forecast_calls=calls["forecast"]
        )

    @property
    def _other_weights(self) -> Fallback:
        advice = f"Call `{'calibrate' if self.calibration else 'optimize'}` again."
        return Fallback(Kind.UNCALIBRATED, _OTHER_WEIGHTS, advice=advice)

    def state(self) -> Mapping[str, Any] | None:
        return self._choice if self.is_frozen or not self._weights else self._measurements()

    def _measurements(self) -> dict[str, Any]:
        return {**(self.knobs.state() if self.knobs else {}), "for": self._identity()}

    def _identity(self) -> str:
        return digest(self._weights, self._options.precision, self._options.max_error)  # stored choices hold this

    def freeze(self, calibrated: Calibrated | None = None) -> None:
        """The knobs stay as they are now."""
        self._watch_adapters()
        self._edits, self._weights = edits(self.model), fingerprint(self.model.named_parameters())
        self._contents, self.is_frozen, self._fits = contents(self.model), True, True
        choice = {**self._measurements(), "contents": self._contents, "output": self.budget and asdict(self.budget)}
        if calibrated:
            name, result, scripts = calibrated
            found = {"component": name, "result": asdict(result), "scripts": list(map(asdict, scripts))}
            choice["calibrated"] = {"version": _CALIBRATION_VERSION, **json.loads(json.dumps(found))}
            self._take_calibration(choice["calibrated"])
        self._choice = choice

    def _take_calibration(self, stored: Mapping[str, Any]) -> None:
        if stored["version"] > _CALIBRATION_VERSION:
            raise RewriteError(f"it was calibrated in format {stored['version']}, by a newer rewriter")
        self.calibration, self.is_frozen, self.budget = Calibration.of(stored["result"]), True, None
        scripts = list(map(Script.of, stored["scripts"]))
        self.skipper = Skipper(stored["component"], scripts, self._why_not_to_skip, self.tell) if scripts else None

    def tell(self, fallback: Fallback) -> None:
        if len(self._fallbacks) < _MOST_FALLBACKS:
            self._fallbacks[fallback] = None
        self._warn(type(self.model).__name__, fallback)

    def call(self, args: Any, kwargs: Any, run: Run, rehearse: Rehearse) -> Any:
        self.caller = vars(self.model).get("forward")
        if trial := current_trial.get():
            return trial.call(self, args, kwargs, run)
        if self.awaits_calibration and not self.is_frozen:  # another thread's request
            with self.under_its_choice():
                return run()
        with self._lock:
            tensors = [] if self.is_frozen else [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
            self.look_at_weights(tensors)
            if self.budget and not self.is_frozen:  # no other thread may run meanwhile, since passes are undone
                return self._deciding(self.budget, tensors, run, rehearse)
            key, self._cache_key = self._cache_key, None
        if self.is_frozen and not self._fits:
            self._warn(type(self.model).__name__, self._other_weights)
        with self.under_its_choice():
            result = self.skipper.call(args, kwargs, run) if self.skipper else run()
        self._store(key)
        return result

    def under_its_choice(self) -> Any:
        if not self.knobs:
            return nullcontext()
        is_unsettled = self.awaits_calibration and not self.is_frozen
        return self.knobs.under(Setting(None if is_unsettled else self.knobs.is_on, is_a_trial=False))

    def look_at_weights(self, tensors: Sequence[Tensor] | None = None, has_changed: bool = False) -> None:
        """`tensors` are those of a call that is about to run."""
        has_changed |= bool(self.knobs and self.knobs.forget_changed()) | bool(self._adapters.forget_changed())
        earlier, self._edits = self._edits, edits(self.model) if self.budget or self.is_frozen else ()
        if not has_changed and earlier == self._edits:
            return
        self._watch_adapters()
        self._weights, choice = fingerprint(self.model.named_parameters()), self._choice or {}
        self._contents = contents(self.model) if "contents" in choice else ""
        self._fits = (choice.get("for"), choice.get("contents", "")) == (self._identity(), self._contents)
        if not self.knobs:
            return
        if self._fits:
            self.knobs.adopt(choice, self.model)
            if not self.is_frozen and choice.get("output"):
                self.is_frozen, self.budget = True, Budget(**choice["output"])
        elif self.is_frozen:
            self.knobs.adopt(choice, self.model)  # which watches them again, since the old ones may come back
            self.knobs.confirmed = set()
        elif tensors is None:
            self._edits = None  # the first call looks in the cache
        elif self._options.caches and not self._options.parallel:  # another rank's cache may hold another choice
            self._recall(self.knobs, tensors)

    def _watch_adapters(self) -> None:
        """A hot swap writes through `.data`, and no knob watches a low-rank weight."""
        self._adapters = Weights()
        for slot in adapter_weights(self.model) if self.budget or self.is_frozen or self.awaits_calibration else ():
            self._adapters.watch(slot)

    def _recall(self, knobs: Knobs, tensors: Sequence[Tensor]) -> None:
        """The cache spares the search. Its choice is still checked, since the code may have been edited."""
        model = fingerprint(self.model.named_buffers()), [type(part).__qualname__ for part in self.model.modules()]
        self._cache_key = digest(rewriter.__version__, self._identity(), model, [x.shape for x in tensors])
        for text in get_all(_CHOICES, self._cache_key):
            knobs.adopt(json.loads(text), self.model)

    def _store(self, key: str | None) -> None:
        if key and not self._fallbacks:
            put(_CHOICES, key, digest(), json.dumps(self._measurements()).encode())

    def _why_not_to_skip(self) -> str | None:
        """Asked once for each request. A merge of adapters writes through `.data`, which no counter sees."""
        with self._lock:
            self.look_at_weights([], fingerprint(self.model.named_parameters()) != self._weights)
        if cache := other_cache(self.model):
            return f"another step cache is on ({cache})"
        return None if self._fits else "the weights or adapters are new"

    def _deciding(self, earlier: Budget, tensors: Sequence[Tensor], run: Run, rehearse: Rehearse) -> Any:
        """A warm-up on constants, or a call too small to meet a knob, leaves the choice to a later call."""
        assert self.knobs
        kind = min((x.shape for x in tensors if x.dim() > 1), key=torch.Size.numel, default=None)
        is_real = kind not in self._idle and not _is_constant(tensors)
        if is_real or has_ranks():  # every rank must call its collectives equally often
            if not self._decide(self.knobs, earlier, rehearse, is_real) and not has_ranks():
                self._idle.add(kind)
            else:
                self._store(self._cache_key)
                self._cache_key = None
                self.freeze()
        with self.under_its_choice():
            return run()

    def _decide(self, knobs: Knobs, earlier: Budget, rehearse: Rehearse, is_real: bool) -> bool:
        """Returns False if the call meets no knob."""
        passes, most, found = 0, earlier.max_error, None

        def error_with(settings: Sequence[Setting]) -> float:
            nonlocal passes
            passes += 1
            with knobs.under(*settings):
                return error(rehearse(False), exact)

        exact = rehearse(True)  # if the inputs are at fault, this raises the model's own error
        try:
            if not exact:
                raise ValueError("the model's output holds no tensor")
            found = budget.fit([knobs], budget.MARGIN * most, error_with) if is_real else None
            reason = "" if found else _WARM_UP_ON_RANKS
            if found and found.possible and not found.chosen:
                reason = f"no choice of linears fits max_error={most}, so all stay in high precision"
        except RewriteError:
            raise
        except Exception as failure:
            raise_interrupt(failure)
            require_live_devices([exact, list(self.model.parameters())], failure)
            reason = f"the output's error could not be measured ({summary(failure)}), so all stay in high precision"
        while has_ranks() and passes < budget.MOST_PASSES:
            error_with([Setting(None)])
        if reason:
            knobs.turn_all_off(reason)
            self.tell(Fallback(Kind.PRECISION, reason, advice="" if is_real else "Warm up on real inputs."))
        measured = found.error if found and found.chosen else None
        self.budget = Budget(most, measured, earlier.checks + 1, earlier.extra_passes + passes + 1)
        log.info("the output's error is %s, after %d extra passes", measured, passes + 1)
        return not found or bool(found.possible)


def _is_constant(tensors: Sequence[Tensor]) -> bool:
    """Whether the largest of them is. One of ones may also be a mask, so floats count first."""
    dense = [x for x in tensors if x.layout == torch.strided and x.numel() > 1 and not x.is_meta]
    dense.sort(key=lambda x: (not x.is_floating_point(), -x.numel()))
    return bool(dense) and bool((dense[0] == dense[0].flatten()[0]).all())


def has_ranks() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
