"""Calls one model as written, optimized or under torch.compile by turns, with the same weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from rewriter._torch.dynamo import forget_compiled
from rewriter.numerics.dry_run import dry_run
from rewriter.runtime.region import running_as_written
from rewriter.runtime.session import Session
from rewriter.timing.hardware import noting_memory

PEERS = ("compile",)


class Variants:
    """`runs[name]()` is to be called inside `around(name)`, which gives it fresh inputs and undoes its effects."""

    def __init__(self, session: Session, args: Sequence[Any], kwargs: Mapping[str, Any], peer: str | None) -> None:
        self._session, self._given = session, (args, kwargs)
        self._inputs = self._given
        models: dict[str, Callable[..., Any]] = {"original": session.model, "optimized": session.model}
        if peer:
            models[peer] = partial(torch.compile(_call), session.model)
        self.runs = {name: partial(self._run, model) for name, model in models.items()}

    def _run(self, model: Callable[..., Any]) -> Any:
        args, kwargs = self._inputs
        return model(*args, **kwargs)

    @contextmanager
    def around(self, name: str) -> Iterator[None]:
        is_ours = name == "optimized"
        if is_ours:
            self._session.install()
        try:
            with dry_run(self._session.model, *self._given) as self._inputs, running_as_written(not is_ours):
                yield
        finally:
            self._session.step_aside()

    @contextmanager
    def noting_memory(self, device: torch.device, peaks: dict[str, int], name: str) -> Iterator[None]:
        with self.around(name), noting_memory(device, peaks, name):
            yield

    def close(self) -> None:
        self._session.uninstall()
        forget_compiled(_call.__code__)


def _call(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo files the peer's graphs under this function, and not under the user's `forward`."""
    return model(*args, **kwargs)
