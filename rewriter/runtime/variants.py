"""Calls one model as written, optimized or under torch.compile by turns, with the same weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from rewriter._torch.dynamo import forget_compiled
from rewriter.numerics.dry_run import copied, leaving_no_trace
from rewriter.runtime.region import running_as_written
from rewriter.runtime.session import Session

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
        self._inputs, is_ours = copied(self._given), name == "optimized"
        if is_ours:
            self._session.install()
        try:
            with leaving_no_trace(self._session.model), nullcontext() if is_ours else running_as_written():
                yield
        finally:
            self._session.step_aside()

    def close(self) -> None:
        self._session.uninstall()
        forget_compiled(_call.__code__)


def _call(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo files the peer's graphs under this function, and not under the user's `forward`."""
    return model(*args, **kwargs)
