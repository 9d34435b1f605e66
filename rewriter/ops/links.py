"""How a collective reaches the other ranks, and two ways to run a split graph in one process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any

import torch
from torch import Tensor


class Link(ABC):
    rank: int

    @abstractmethod
    def exchange(self, number: int, sent: Tensor, ranks: int, to_each: bool) -> Tensor:
        """A new stack of what each rank has sent to this one. With `to_each`, `sent` has one item for each rank."""

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = current_link.set(self)
        try:
            yield
        finally:
            current_link.reset(token)


current_link = ContextVar[Link | None]("link", default=None)


class Loopback(Link):
    """Every rank seems to hold the first one's tokens. The work is a rank's, so its kernels can be timed."""

    rank = 0

    def exchange(self, number: int, sent: Tensor, ranks: int, to_each: bool) -> Tensor:
        return sent.clone() if to_each else torch.stack([sent] * ranks)


class _Waiting(BaseException):
    """No `except Exception` on its way up may take it for a failure."""

    def __init__(self, sent: Tensor, ranks: int) -> None:
        self.sent, self.ranks = sent, ranks


class _Emulated(Link):
    def __init__(self, rank: int, earlier: list[list[Tensor]]) -> None:
        self.rank, self._earlier, self._number = rank, iter(earlier), -1

    def exchange(self, number: int, sent: Tensor, ranks: int, to_each: bool) -> Tensor:
        if number <= self._number:
            raise RuntimeError("the collectives have been reordered")
        self._number = number
        if (of_all := next(self._earlier, None)) is None:
            raise _Waiting(sent, ranks)
        return torch.stack([x[self.rank] if to_each else x for x in of_all])


def on_each_rank(run: Callable[[], Any], results: int = 1) -> list[Any]:
    """What the first so many ranks would return, exactly, with no other process.

    Each rank runs as far as the first collective whose result is unknown, and then all start again. So a check or a
    bisection is one rank's own affair, however often it runs the graph.
    """
    if isinstance(current_link.get(), Loopback):
        return [run()] * results
    earlier: list[list[Tensor]] = []
    while True:
        sent, returned, ranks = list[Tensor](), list[Any](), results
        for rank in count():
            if rank == ranks:
                break
            try:
                with _Emulated(rank, earlier).in_use():
                    returned.append(run())
            except _Waiting as waiting:
                sent.append(waiting.sent)
                ranks = waiting.ranks
        if not sent:
            return returned
        earlier.append(sent)
