"""Tells cheaply whether the ranks hold the same values."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import lru_cache
from typing import Any

import numpy
import torch
from torch import Tensor

from rewriter._torch.dispatch import has_function_override
from rewriter.cache.disk import digest
from rewriter.lossy.identity import has_values, words
from rewriter.parallel.axes import order_of

_WIDTH = 251  # a prime, so that a column cuts across every axis
_SAMPLE, _OF_A_WEIGHT = 64, 8  # numbers
_ROUNDINGS = 0.05  # of a sample's norm; ranks with other kernels, or after a fallback, differ by less
_PLAIN = (type(None), bool, int, float, complex, str, bytes, slice, Enum, torch.dtype, numpy.generic)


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
    if isinstance(x, torch.Generator):
        yield checksum(x.get_state())
    elif isinstance(x, Tensor):
        yield tuple(x.shape), x.dtype, checksum(x.as_subclass(Tensor) if has_function_override(x) else x)
    elif isinstance(x, numpy.ndarray):
        yield from _parts(x.tolist(), depth - 1) if x.dtype == object else (x.shape, digest(x.tobytes()))
    elif isinstance(x, _PLAIN):
        yield x
    elif depth > 0 and (items := _items(x)) is not None:
        for key in sorted(items, key=str):
            yield from (*_parts(key, 0), *_parts(items[key], depth - 1))
    else:
        yield type(x).__name__


def _items(x: Any) -> Mapping[Any, Any] | None:
    if isinstance(x, list | tuple):
        return dict(enumerate(x))
    if is_dataclass(x):
        return {field.name: getattr(x, field.name, None) for field in fields(x)}
    return x if isinstance(x, Mapping) else dict.fromkeys(x) if isinstance(x, set | frozenset) else None


def first_that_differs(each: Sequence[Mapping[Any, Any]]) -> tuple[Any, int] | None:
    """A key, and a rank that has another value for it than the first rank."""
    pairs = ((key, rank) for rank, own in enumerate(each) for key in {**each[0], **own})
    return next(((key, rank) for key, rank in pairs if each[rank].get(key) != each[0].get(key)), None)


class Samples:
    """A few numbers of some tensors, which stay on the device until the call has ended."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Tensor] = {}
        self._weights: defaultdict[object, list[tuple[str, Tensor]]] = defaultdict(list)  # by dtype and device

    def take(self, name: Hashable, x: Tensor) -> None:
        if _can_be_sampled(x):
            x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
            self._values[name] = x.detach().take(_spread(x.numel(), x.device))

    def take_weights(self, name: str, weights: Iterable[Tensor]) -> None:
        """A run from the middle of each, so that a block takes one launch. No counter sees a write through `.data`."""
        runs = defaultdict(list)
        for x in filter(_can_be_sampled, weights):
            x = x if x.is_contiguous() else x.permute(order_of(x))[(0,) * (x.dim() - 1)].contiguous()
            count = min(x.numel(), _OF_A_WEIGHT)
            run = x.detach().as_strided((count,), (1,), x.storage_offset() + (x.numel() - count) // 2)
            runs[x.dtype, x.device].append(run)
        for kind, some in runs.items():
            self._weights[kind].append((name, torch.cat(some)))

    def read(self) -> tuple[dict[Hashable, list[float]], dict[str, str]]:
        """The values, and a digest of each block's weights."""
        values = {name: x.cpu().float().nan_to_num(0, 0, 0).tolist() for name, x in self._values.items()}
        weights = dict[str, str]()
        for names, runs in (zip(*some, strict=True) for some in self._weights.values()):
            for name, run in zip(names, torch.cat(runs).cpu().split(list(map(len, runs))), strict=True):
                weights[name] = digest(weights.get(name), run.tolist())
        self._values, self._weights = {}, defaultdict(list)
        return values, weights


def _can_be_sampled(x: Tensor) -> bool:
    return bool(has_values(x)) and not (x.is_floating_point() and x.element_size() == 1)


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
