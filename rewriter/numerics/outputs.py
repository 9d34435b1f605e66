"""What a request returns to its user, as numbers: pictures, frames, latents or audio."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from rewriter.numerics.tolerance import error

_DEPTH = 5
_CHANNELS = (1, 3, 4)


class Output(NamedTuple):
    tensors: list[Tensor]  # on the host

    @classmethod
    def of(cls, returned: Any) -> "Output":
        return cls(list(_tensors(returned, _DEPTH)))

    def error(self, exact: "Output") -> float:
        return error(self.tensors, exact.tensors)

    def psnr(self, exact: "Output") -> float | None:
        if not all(map(_is_pictures, exact.tensors)) or not 0 < self.error(exact) < math.inf:
            return None
        squares = sum(float((a - b).double().square().sum()) for a, b in zip(self.tensors, exact.tensors, strict=True))
        return 10 * math.log10(sum(map(Tensor.numel, exact.tensors)) / squares)

    def pictures(self) -> list[Any]:
        """As arrays of bytes, with the channels last."""
        last = (x if x.size(-1) in _CHANNELS else x.movedim(-3, -1) for x in filter(_is_pictures, self.tensors))
        return [(255 * picture).round().byte().numpy() for x in last for picture in x.reshape(-1, *x.shape[-3:])]


def _is_pictures(x: Tensor) -> bool:
    has_channels = x.dim() >= 3 and (x.size(-1) in _CHANNELS or x.size(-3) in _CHANNELS)
    return has_channels and x.numel() > 0 and not x.is_complex() and bool(((x >= 0) & (x <= 1)).all())


def _tensors(x: Any, depth: int) -> Iterator[Tensor]:
    if hasattr(x, "__array_interface__"):  # NumPy's arrays, and PIL's pictures
        array = numpy.array(x) if isinstance(x, numpy.ndarray | numpy.generic) else numpy.atleast_3d(numpy.array(x))
        x = torch.from_numpy(array) if array.dtype.kind in "fiuc" else None
    if isinstance(x, Tensor):
        x = x.detach().to("cpu", torch.promote_types(x.dtype, torch.float32), copy=True) / (
            255 if x.dtype == torch.uint8 else 1
        )
        yield x
    elif isinstance(x, list | tuple) and depth:
        found = [tensor for item in x for tensor in _tensors(item, depth - 1)]
        are_frames = isinstance(x, list) and len({tensor.shape for tensor in found}) == 1
        yield from [torch.stack(found)] if are_frames else found  # a dark frame has no relative error by itself
    elif depth and not isinstance(x, torch.nn.Module):
        yield from _tensors(tuple((x if isinstance(x, Mapping) else getattr(x, "__dict__", {})).values()), depth - 1)
