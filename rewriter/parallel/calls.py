"""One model's calls on several ranks: what they agree on at the start and at the end."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from rewriter._torch import pytree
from rewriter._torch.dispatch import outside_tracing
from rewriter.errors import RewriteError
from rewriter.ir.boundary import Layout, Step
from rewriter.lossy.switches import Switches
from rewriter.numerics.tolerance import tensors_in
from rewriter.ops.collectives import rows_of
from rewriter.parallel.alike import Samples, checksum, described, first_that_differs, first_that_strays
from rewriter.parallel.lazy import Shard, gather_all
from rewriter.parallel.splitting import runs_whole
from rewriter.parallel.team import Team, current_team
from rewriter.parallel.turn import Turn
from rewriter.plan.graph import ALL_GATHER, Collective, Place

_SAME_CALL = "Every rank has to make the same call: give all of them one seed, or broadcast the inputs"
_BOTH = (
    "diffusers' context parallelism splits this model's tokens already; "
    "leave out either `enable_parallelism` or `parallel=`"
)
_APART = runs_whole("gradients are on, and the ranks have different inputs")
_OUTPUT = "the output"


def refuse_other_splits(model: nn.Module) -> None:
    if getattr(getattr(model, "_parallel_config", None), "context_parallel_config", None) is not None:
        raise RewriteError(_BOTH)


class _Closing(NamedTuple):
    samples: Mapping[Any, list[float]]
    weights: Mapping[str, str]
    outputs: list[str]
    measured: Mapping[str, Any]  # for 8 bits


class Parallel:
    turn = Turn

    def __init__(self, team: Team, switches: Switches | None, on_no_split: Callable[[], None]) -> None:
        self._on_no_split, self._has_split = on_no_split, False
        self.team, self.ranks, self._switches = team, team.size, switches
        self.gathers: list[Collective] = []  # between the blocks, in the latest call
        self._depth = self._turns = 0
        self._samples, self._sampled = Samples(), WeakValueDictionary[int, Tensor]()
        self._is_apart = False  # the ranks train, each on a batch of its own
        self.has_other_numbers = False  # a block of this call computes something else on some rank

    def call(self, module: nn.Module, run: Callable[[], Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Nothing that comes out of here is lazy, and every rank gets the same bits."""
        with self.team.call():
            self._depth += 1
            try:
                if self._depth == 1:
                    self._begin(module, args, kwargs)
                self._end(result := run())
                return result
            finally:
                self._depth -= 1

    def _begin(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        refuse_other_splits(module)
        self.gathers, self._turns, self._samples, self.has_other_numbers = [], 0, Samples(), False
        self._sampled.clear()
        given = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in (*given, *module.parameters()))
        gather_all(given)
        with outside_tracing():
            own = described(type(module).forward, args, kwargs)
        each, all_train = zip(*self.team.meet(f"the start of {type(module).__name__}", (own, trains)), strict=True)
        self._is_apart = bool(found := first_that_differs(each))
        if found and not all(all_train):
            raise self.team.ended(
                f"ranks 0 and {found[1]} were given different inputs: {found[0]} differs. {_SAME_CALL}"
            )

    def _end(self, result: Any) -> None:
        outputs = tensors_in(result) if self._turns else []
        gather_all(outputs, touched_at="")
        with outside_tracing():
            outputs = [] if any(x.requires_grad for x in outputs) else outputs
            for index, x in enumerate(outputs):
                self._samples.take((_OUTPUT, index), x)
            measured = self._switches.new_measurements() if self._switches else {}
            own = _Closing(*self._samples.read(), list(map(checksum, outputs)), measured)
        has_run_whole, self._turns = self._turns and outputs and not self._has_split, 0
        self._sampled.clear()
        self.team.together("the end of the call", own, partial(self._close, outputs))
        if has_run_whole:
            self._on_no_split()

    def _close(self, outputs: Sequence[Tensor], each: Sequence[_Closing]) -> None:
        if found := first_that_differs([x.weights for x in each]):
            raise self.team.ended(f"ranks 0 and {found[1]} hold different weights in {found[0]}")
        if found := first_that_strays([x.samples for x in each]):
            (name, *_), rank = found
            cause = "as by other weights, other random numbers or a hook on only one of them"
            raise self.team.ended(f"{name} differs between ranks 0 and {rank}, {cause}")
        has_sent = self.team.gather_the_rest()
        if self._switches:
            self._switches.agree([x.measured for x in each])
        # Roundings would show in the next call's inputs. A rank with other numbers keeps its own result.
        if not self.has_other_numbers and any(x.outputs != each[0].outputs for x in each):
            self._level(outputs, self.team.meet("the output", [(x.shape, x.dtype) for x in outputs]))
            has_sent = True
        if has_sent:  # a rank that has failed in that must be heard
            self.team.meet("the last collective")

    def _level(self, outputs: Sequence[Tensor], shapes: Sequence[Any]) -> None:
        if any(x != shapes[0] for x in shapes):
            raise self.team.ended(f"the ranks' outputs have different shapes. {_SAME_CALL}")
        for x, first in [(x, self.team.of_all(x, itemgetter(0))) for x in outputs if x.numel()]:
            if not torch.equal(x, first):
                with torch.inference_mode(x.is_inference()):
                    x.copy_(first)

    def block(self, path: str, module: nn.Module, run: Callable[[Turn | None], Any], args: Any, kwargs: Any) -> Any:
        """A block that the model's call has not led to is a call of its own."""
        if self.team.is_busy_elsewhere():
            return run(None)
        if current_team.get() is not self.team or not self._depth:
            return self.call(module, partial(self.block, path, module, run, args, kwargs), args, kwargs)
        if self._is_apart:
            return run(self.turn(self, path, _APART))
        self._turns += 1
        result = run(turn := self.turn(self, path))
        turn.end()
        return result

    def sample(self, path: str, inputs: Sequence[Any]) -> None:
        """Equal inputs may still meet other weights, and the model's own code may make other values on each rank."""
        self._has_split, name = True, path or "the model"
        self._samples.take_weights(name, (x for x in inputs if isinstance(x, nn.Parameter)))
        for index, x in enumerate(x for x in inputs if isinstance(x, Tensor) and x.dim()):
            if type(x) is Tensor and id(x) not in self._sampled:
                self._sampled[id(x)] = x
                self._samples.take((f"an input of {name}", index, self._turns), x)

    def note_gather(self, path: str, notes: list[Collective], shard: Shard, source: str) -> None:
        layout, whole = shard.layout, "code outside the split blocks reads its result"
        handed = shard.local.nbytes // shard.local.size(layout.axis) * rows_of(layout.lengths, self.ranks)
        reason = whole if source else "its result outlives the call"
        notes.append(Collective(ALL_GATHER, Place(path, source), reason, Step(0, False, handed).sent(self.ranks)))

    def lazy(self, path: str, local: Tensor, layout: Layout, order: Sequence[int]) -> Tensor:
        shard = self.team.new_shard(local, layout, order)
        shard.on_touch = partial(self.note_gather, path, self.gathers)
        return shard.lazy()
