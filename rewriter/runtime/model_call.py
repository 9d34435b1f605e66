"""Stands in for the `forward` of a whole model that runs in 8 bits: it notices new weights, and holds the budget."""

import json
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

import rewriter
from rewriter._torch import pytree
from rewriter.cache.disk import digest, get_all, put
from rewriter.errors import RewriteError, summary
from rewriter.frontend.call import size_of
from rewriter.frontend.glue import unrecorded
from rewriter.frontend.progress import log
from rewriter.lossy import budget
from rewriter.lossy.switches import Setting, is_switched, switched
from rewriter.lossy.weights import fingerprint, writes_to
from rewriter.numerics.dry_run import copied, leaving_no_trace
from rewriter.numerics.reference import Replay
from rewriter.numerics.tolerance import error, tensors_in
from rewriter.plan.fallback import Fallback, Kind
from rewriter.plan.precision import Budget
from rewriter.runtime.compiler import Compiler
from rewriter.runtime.region import Region, is_running_as_written, running_as_written
from rewriter.runtime.stand_in import StandIn, stand_ins
from rewriter.stored.pickles import saved_as

CHECKED_CALLS = (1, 2, 5, 12, 25, 50)
_MOST_CHECKS = 16  # for one set of weights
_GROWTH = 4
_SHELF = "precision"


class Overseer(StandIn):
    def start(self, compiler: Compiler, regions: Sequence[Region], stored: Mapping[str, Any] | None = None) -> None:
        """`stored` is an earlier `state`, which counts if the weights turn out to be the same."""
        assert compiler.switchboard
        self._compiler, self._board, self._regions, self.stored = compiler, compiler.switchboard, regions, stored
        self.fallback: Fallback | None = None
        self.budget = None if (most := compiler.options.max_error) is None else Budget(most, None, 0, 0)
        self._weights = ""  # their fingerprint
        self._calls = self._checks = self._size = 0
        self._writes: object = None
        self._idle: set[object] = set()  # the kinds of call in which no linear has enough rows
        self._is_warming_up = True
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return saved_as("overseer", {name: vars(self)[name] for name in ("module", "wrapped", "installed")})

    def state(self) -> Mapping[str, Any] | None:
        return {**self._board.state(), "for": self._identity()} if self._weights else self.stored

    def take_up(self, stored: Mapping[str, Any] | None) -> None:
        """So that a report shows the choices before the first call, which looks at the weights again."""
        self.stored, self._weights = stored, fingerprint(self.module.named_parameters())
        if stored and stored["for"] == self._identity():
            self._board.adopt(stored, self.module)
        self._weights = ""

    def _identity(self) -> str:
        return digest(self._weights, self._compiler.options.precision, self._compiler.options.max_error)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.call_original(args, kwargs)
        if of_a_copy := self.of_a_copy(sys._getframe(1)):
            return of_a_copy(*args, **kwargs)
        forward = self.wrapped if isinstance(self.wrapped, Region) and self.wrapped in self._regions else self.original
        if not self._is_in_charge():
            return forward(*args, **kwargs)
        with self._overseeing():
            with self._lock:
                key = self._prepare(forward, args, kwargs)
            result = forward(*args, **kwargs)
        if key and not self.fallback:
            put(_SHELF, key, digest(), json.dumps(self.state()).encode())
        return result

    def _is_in_charge(self) -> bool:
        """Not so while another session looks at the model, as `verify` does, or while its regions run as written."""
        if not self.installed or is_running_as_written() or is_switched() or self._compiler.options.preview:
            return False
        standing = [x for region in self._regions[:1] for x in stand_ins(region.module) if isinstance(x, Region)]
        needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in self.module.parameters())
        is_nested = getattr(self._board.overseen, "is_on", False)
        return not (needs_gradients or is_nested or any(x.compiler is not self._compiler for x in standing))

    @contextmanager
    def _overseeing(self) -> Iterator[None]:
        self._board.overseen.is_on = True
        try:
            yield
        finally:
            self._board.overseen.is_on = False

    def _prepare(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> str | None:
        """Returns the key under which the choices are to be cached, if they are new."""
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        key = None
        if is_new := self._is_new(tensors):
            self._calls = self._checks = self._size = 0
            key = self._recall(tensors)
        kind = min((x.shape for x in tensors if x.dim() > 1), key=torch.Size.numel, default=None)
        if not self.budget or (kind in self._idle and not is_new):
            return key
        board, size = self._board, size_of(tensors)
        self._calls += 1
        has_grown = size > _GROWTH * self._size or (board.has_news and size >= self._size)
        is_due = self._calls in CHECKED_CALLS or (has_grown and not _has_ranks())
        is_settled = not is_new and ((self.fallback and not _has_ranks()) or not self._compiler.options.is_for_real)
        if is_due and not is_settled and self._checks < _MOST_CHECKS:
            try:
                has_work = self._check(self.budget, partial(self._rehearse, forward, args, kwargs), is_new or has_grown)
            except BaseException:
                self._calls -= 1
                raise
            self._checks, board.has_news = self._checks + 1, False
            if has_work or _has_ranks():
                self._size = max(self._size, size)
            else:  # such as one token of a decoder
                self._calls, self._idle = self._calls - 1, {*self._idle, kind}
        return key

    def _is_new(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the weights are others, or all that was measured so far came of a warm-up on constants."""
        writes, earlier = self.budget and writes_to(self.module.named_parameters()), self._writes
        self._writes, is_new = writes, self._board.forget_changed() or not self._weights or writes != earlier
        if self._is_warming_up and not _is_constant(tensors):
            self._is_warming_up, is_new = False, True
            self._board.forget(self._board.measured if self._weights else ())
        return is_new

    def _recall(self, tensors: Sequence[Tensor]) -> str | None:
        self._weights = fingerprint(self.module.named_parameters())
        if self.stored and self.stored["for"] == self._identity():
            self._board.adopt(self.stored, self.module)
            return None
        if not self._compiler.options.is_for_real or os.environ.get("REWRITER_CACHE_GRAPHS") == "0":
            return None
        shapes = [x.shape for x in tensors], self._is_warming_up
        for text in get_all(_SHELF, key := digest(rewriter.__version__, self._identity(), shapes)):
            self._board.adopt(json.loads(text), self.module)
        return key

    def _rehearse(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> list[Tensor]:
        """A call that leaves no trace in the inputs, the model or the random state."""
        own_args, own_kwargs = copied((args, kwargs))
        random_state = Replay(pytree.tree_leaves((args, kwargs)), [], may_draw=True)
        try:
            with unrecorded(), leaving_no_trace(self.module):
                return [x.clone() for x in tensors_in(forward(*own_args, **own_kwargs))]
        finally:
            random_state.rewind()

    def _check(self, earlier: Budget, rehearse: Callable[[], list[Tensor]], is_new: bool) -> bool:
        """Returns False if the call has no linear that could run in 8 bits."""
        passes, most, found = 0, earlier.max_error, None

        def error_with(setting: Setting) -> float:
            nonlocal passes
            passes += 1
            with switched(setting):
                return error(rehearse(), exact)

        with running_as_written():  # if the inputs are at fault, this raises the model's own error
            exact = rehearse()
        try:
            if not exact:
                raise ValueError("the model's output holds no tensor")
            found = budget.fit(self._board, most, error_with, is_new)
            reason = f"no choice of linears fits max_error={most}" if found.possible and not found.admitted else ""
        except RewriteError:
            raise
        except Exception as failure:
            self._board.admitted, reason = set(), f"the output's error could not be measured ({summary(failure)})"
        while _has_ranks() and passes < budget.MOST_PASSES:  # every rank must call its collectives equally often
            error_with(Setting(None))
        latest = None if reason or not found else found.error if found.possible else earlier.error
        self.budget = Budget(most, latest, earlier.checks + 1, earlier.extra_passes + passes + 1)
        log.info("the output's error is %s, after %d extra passes", latest, passes + 1)
        self.fallback = Fallback(Kind.PRECISION, f"{reason}, so all stay in high precision") if reason else None
        if self.fallback:
            self._compiler.warn(type(self.module).__name__, self.fallback)
        return not found or bool(found.possible)


def _is_constant(tensors: Sequence[Tensor]) -> bool:
    """Whether the largest of them is. One of ones may also be a mask, so floats count first."""
    dense = [x for x in tensors if x.layout == torch.strided and x.numel() > 1 and not x.is_meta]
    dense.sort(key=lambda x: (not x.is_floating_point(), -x.numel()))
    return bool(dense) and bool((dense[0] == dense[0].flatten()[0]).all())


def _has_ranks() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
