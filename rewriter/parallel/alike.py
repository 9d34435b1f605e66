"""Tells cheaply whether the ranks hold the same values."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from functools import lru_cache
from typing import Any

import numpy
import torch
from torch import Tensor

from rewriter.cache.disk import digest
from rewriter.lossy.identity import has_values, words

_WIDTH = 251  # a prime, so that a column cuts across every axis
_SAMPLE = 64
_ROUNDINGS = 0.05  # of a sample's norm; ranks with other kernels, or after a fallback, differ by less
_PLAIN = (type(None), bool, int, float, complex, str, bytes, slice, torch.dtype, numpy.generic)


def checksum(x: Tensor) -> str:
    """Of all its bits and their order, in two passes on its device. Integer sums are the same on every device."""
    if not has_values(x):
        return ""
    flat = words(x)
    grid = flat[len(flat) % _WIDTH :].view(-1, _WIDTH)
    sums = [flat[: len(flat) % _WIDTH], grid.sum(0, dtype=torch.int32), grid.sum(1, dtype=torch.int32)]
    return digest(torch.cat(sums).cpu().numpy().tobytes())


def described(forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, str]:
    """Each argument of a call, by its name."""
    code = getattr(inspect.unwrap(forward), "__code__", None)
    names = code.co_varnames[1 : code.co_argcount] if code else ()
    named = {names[index] if index < len(names) else f"argument {index}": x for index, x in enumerate(args)}
    return {name: digest(list(_parts(x))) for name, x in (named | dict(kwargs)).items()}


def _parts(x: Any, depth: int = 6) -> Iterator[object]:
    """Of an object of any other class only that counts, since it may be a rank's own, as a logger is."""
    if isinstance(x, torch.Generator | numpy.ndarray):
        yield digest((x.get_state().numpy() if isinstance(x, torch.Generator) else x).tobytes())
    elif isinstance(x, Tensor):
        yield tuple(x.shape), x.dtype, checksum(x)
    elif isinstance(x, _PLAIN):
        yield x
    elif depth and (isinstance(x, list | tuple | Mapping) or is_dataclass(x)):
        items: Mapping[Any, Any] = (
            dict(enumerate(x)) if isinstance(x, list | tuple) else x if isinstance(x, Mapping) else _fields(x)
        )
        for key in sorted(items, key=str):
            yield from (*_parts(key, 0), *_parts(items[key], depth - 1))
    else:
        yield type(x).__name__


def _fields(x: Any) -> Mapping[str, Any]:
    return getattr(x, "__dict__", {})


def first_that_differs(each: Sequence[Mapping[Any, Any]]) -> tuple[Any, int] | None:
    """A key, and a rank that has another value for it than the first rank."""
    pairs = ((key, rank) for rank, own in enumerate(each) for key in {**each[0], **own})
    return next(((key, rank) for key, rank in pairs if each[rank].get(key) != each[0].get(key)), None)


class Samples:
    """A few numbers of some tensors, which stay on the device until the call has ended."""

    def __init__(self) -> None:
        self._taken: dict[Hashable, Tensor] = {}

    def take(self, name: Hashable, x: Tensor) -> None:
        if has_values(x) and not (x.is_floating_point() and x.element_size() == 1):
            x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
            self._taken[name] = x.detach().take(_spread(x.numel(), x.device))

    def read(self) -> dict[Hashable, list[float]]:
        taken, self._taken = self._taken, {}
        return {name: x.cpu().float().nan_to_num(0, 0, 0).tolist() for name, x in taken.items()}


@lru_cache(maxsize=64)
def _spread(count: int, device: torch.device) -> Tensor:
    """By the golden ratio, which falls into step with no axis."""
    return torch.tensor([int(index * 0.6180339887 % 1 * count) for index in range(_SAMPLE)], device=device)


def first_that_strays(each: Sequence[Mapping[Hashable, list[float]]]) -> tuple[Any, int] | None:
    """A sample that is further from the first rank's than roundings explain, and its rank."""
    for rank, own in enumerate(each):
        for name in (name for name in own if name in each[0] and own is not each[0]):
            ours, theirs = numpy.array(each[0][name]), numpy.array(own[name])
            if numpy.linalg.norm(ours - theirs) > _ROUNDINGS * numpy.linalg.norm(ours):
                return name, rank
    return None
