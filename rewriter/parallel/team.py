"""Keeps the ranks of one group together.

Before any tensor is sent, the ranks meet on their hosts and say what they are about to do. So no rank waits in a
collective that another will not join, whether that one has failed, has fallen back or is still compiling.
"""

import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewriter._torch.dispatch import outside_tracing
from rewriter.errors import RewriteError, summary
from rewriter.ir.boundary import Layout, Step
from rewriter.ops.collectives import joined
from rewriter.ops.links import Link
from rewriter.parallel.channel import Channel, RankFailed, group_of
from rewriter.parallel.lazy import Shard

_FAILED, _GATHER = "failed", "gather"
_TOO_LATE = "this tensor is from a call that has failed on several ranks; reset the step cache, or whatever holds it"


class _Note(NamedTuple):
    topic: str  # in words, as what the rank is at
    content: Any
    is_optional: bool
    held: list[int]  # its shards
    in_use: list[int]  # those whose lazy tensors it still has


class Team:
    def __init__(self, channel: Channel) -> None:
        self.channel, self.size = channel, channel.size
        self._calls = threading.RLock()  # threads take turns, call by call
        self._talks = threading.RLock()  # any of them may touch a lazy tensor
        self._depth = self._serial = 0
        self._shards: dict[int, Shard] = {}
        self._failure: str | None = None  # of this call, which all ranks know of

    def __deepcopy__(self, memo: object) -> "Team":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that is saved whole is loaded without its ranks."""
        return bool, ()

    @contextmanager
    def call(self) -> Iterator[None]:
        """Whatever is raised in here ends the call on all ranks."""
        with self._calls:
            token, self._depth = current_team.set(self), self._depth + 1
            try:
                yield
            except BaseException as error:
                self._announce(error)
                raise
            else:
                if self._depth == 1 and self.channel.interrupt:  # the others have returned, so it is this rank's alone
                    raise self.channel.interrupt
            finally:
                current_team.reset(token)
                self._depth -= 1
                if not self._depth:
                    with self._talks:
                        self._shards, self._serial, self._failure, self.channel.interrupt = {}, 0, None, None

    def is_busy_elsewhere(self) -> bool:
        return self._depth > 0 and current_team.get() is not self

    def meet(self, topic: str, content: Any = None) -> list[Any]:
        """What each rank says on the topic."""
        with self._talks:
            self._raise_if_ended()
            return self._meet(topic, content, is_optional=False) or []

    def offer(self, topic: str, content: Any) -> list[Any] | None:
        """As `meet`, but None if some rank is not there. It raises nothing, so a compile can call it."""
        with self._talks, suppress(RankFailed):
            return None if self._failure or current_team.get() is not self else self._meet(topic, content, True)
        return None

    def _meet(self, topic: str, content: Any, is_optional: bool) -> list[Any] | None:
        while True:
            in_use = [serial for serial, shard in self._shards.items() if shard.is_in_use]
            own = _Note(topic, content, is_optional, list(self._shards), in_use)
            with outside_tracing(), self._noting_failure():
                notes: list[_Note] = self.channel.compare(own)
            wanted = {x for note in notes for x in note.in_use}.intersection(*(note.held for note in notes))
            self._shards = {serial: shard for serial, shard in self._shards.items() if serial in wanted}
            for rank, note in enumerate(notes):
                if note.topic == _FAILED:
                    self.gather_the_rest()  # a step cache may hold some, and read them in the next call
                    raise self.ended(f"the call has failed on rank {rank}: {note.content}")
            if asked := [note.content for note in notes if note.topic == _GATHER]:
                self._gather(min(asked))
                if topic == _GATHER and content not in self._shards:
                    return None
            elif all(note.topic == topic for note in notes):
                return [note.content for note in notes]
            elif is_optional:
                return None
            elif not any(note.is_optional for note in notes):
                places = ", and ".join(f"rank {rank} is at {note.topic}" for rank, note in enumerate(notes))
                raise self.ended(f"the ranks have taken different ways through the model: {places}")

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except RankFailed as failure:
            self._failure = str(failure)
            raise

    def ended(self, reason: str) -> RankFailed:
        """For a fault that all ranks have found together."""
        self._failure = reason
        return RankFailed(reason)

    def _raise_if_ended(self) -> None:
        interrupt, self.channel.interrupt = self.channel.interrupt, None
        if interrupt:
            self._announce(interrupt)
            raise interrupt
        if self._failure:  # the model's own code has caught it
            raise RankFailed(self._failure)

    def _announce(self, error: BaseException) -> None:
        with self._talks, suppress(RankFailed):
            if not self._failure:
                self._meet(_FAILED, summary(error), is_optional=False)

    def together(self, topic: str, content: Any, then: Callable[[list[Any]], Any]) -> Any:
        """A meeting and the collectives that it agrees on, with no other thread's between them."""
        with self._talks:
            return then(self.meet(topic, content))

    def run(self, steps: Sequence[Step], device: torch.device, work: Callable[[Link], Any]) -> Any:
        """Once agreed, every step is taken. If the work fails, the rest go out empty, and then the others are told."""
        wire = _Wire(self.channel, steps)
        try:
            with self._noting_failure(), wire.in_use():
                result = work(wire)
                if wire.due:
                    raise RewriteError("the graph has left out one of its collectives")
                return result
        except BaseException as error:
            if not self._failure:
                if isinstance(error, torch.OutOfMemoryError):
                    traceback.clear_frames(error.__traceback__)  # which frees the work's tensors
                wire.play_out(device)
                self._announce(error)
            raise

    def new_shard(self, local: Tensor, layout: Layout, order: Sequence[int]) -> Shard:
        self._serial += 1
        shard = self._shards[self._serial] = Shard(local, layout, order, partial(self._ask_for, self._serial))
        return shard

    def _ask_for(self, serial: int, shard: Shard) -> None:
        """Only this rank may want it, as for a log. The others lend their rows from wherever they wait."""
        with self._talks:
            if self._shards.get(serial) is shard:
                self.meet(_GATHER, serial)
            elif shard.is_in_use:
                raise RewriteError(_TOO_LATE)

    def _gather(self, serial: int) -> None:
        shard = self._shards.pop(serial)
        with outside_tracing():
            self.of_all(shard.local, lambda parts: shard.fill(partial(joined, parts, *shard.layout, shard.order)))

    def of_all(self, x: Tensor, then: Callable[[Tensor], Any]) -> Any:
        """Gives `then` the stack of every rank's tensor."""
        steps = [Step(0, False, x.nbytes)]
        return self.run(steps, x.device, lambda wire: then(wire.exchange(0, x.contiguous(), self.size, False)))

    def gather_the_rest(self) -> bool:
        """Right after a meeting, which has left the same shards on all ranks. Returns whether there were any."""
        for serial, shard in (rest := dict(self._shards)).items():
            shard.on_touch(shard, "")
            self._gather(serial)
        return bool(rest)

    def gather_all(self) -> bool:
        """Returns whether anything was lazy."""
        for shard in (in_use := [shard for shard in self._shards.values() if shard.is_in_use]):
            shard.gather()
        return bool(in_use)


class _Wire(Link):
    def __init__(self, channel: Channel, steps: Sequence[Step]) -> None:
        self.rank, self._channel, self.due = channel.rank, channel, deque(steps)

    def exchange(self, number: int, sent: Tensor, ranks: int, to_each: bool) -> Tensor:
        if not self.due or self.due[0] != (number, to_each, sent.nbytes):
            raise RewriteError("the graph has made another collective than the ranks have agreed on")
        received, work = self._channel.start(sent, to_each)
        self.due.popleft()
        self._channel.wait(work)
        return received

    def play_out(self, device: torch.device) -> None:
        while self.due:
            number, to_each, size = self.due[0]
            self.exchange(number, torch.zeros(size, dtype=torch.int8, device=device), self._channel.size, to_each)


current_team = ContextVar[Team | None]("team", default=None)


def team_of(choice: object) -> Team | None:
    """None for a group of one. All models on a group share its team, so one may call another."""
    if isinstance(choice, Team):
        return choice
    team = _team(group_of(choice)) if choice not in (False, None) else None
    return team if team and team.size > 1 else None


@cache
def _team(group: Any) -> Team:
    return Team(Channel(group))
