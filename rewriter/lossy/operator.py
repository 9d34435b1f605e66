"""The operator that stands for the linears of one input. It asks the `wiring` in force how each is to run."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from rewriter.lossy.arithmetic import Multiplier, Norm, Quantized, group_for
from rewriter.ops.numerics import autocast_dtype

LEAST_ROWS = 17  # with fewer, reading the weight is all the work; and CUDA's int8 matmul takes no fewer
FEW_ROWS = f"it has fewer than {LEAST_ROWS} rows, too few to gain"


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    gelu: bool
    exact_kernel: str  # the kernel for linears that runs it in high precision


@dataclass
class Input:
    """What the layers share. Each form of it is made when the first of them needs it."""

    x: Tensor
    norm: Norm | None
    _forms: dict[tuple[object, int], Quantized] = field(default_factory=dict)
    _values: Tensor | None = None

    @property
    def rows(self) -> int:
        return self.x.shape[:-1].numel()

    def values(self, multiplier: Multiplier) -> Tensor:
        if self._values is None:
            self._values = multiplier.normed(self.x, self.norm)
        return self._values

    def times(self, multiplier: Multiplier, weight: Sequence[Tensor], layer: Layer, group: int) -> Tensor:
        if (key := (type(multiplier).quantize, group)) not in self._forms:
            self._forms[key] = multiplier.quantize(self.x, self.norm, group)
        return multiplier.multiply(self._forms[key], weight, layer.bias, layer.gelu, self.x.dtype)

    def afresh(self, multiplier: Multiplier, layer: Layer, is_rotated: bool) -> Tensor:
        """With nothing kept of the weight."""
        group = group_for(self.x.size(-1), is_rotated)
        return self.times(multiplier, multiplier.prepare(layer.weight.to(self.x), group), layer, group)


Wiring = Callable[[Input, Layer], Tensor]
_thread = threading.local()


@contextmanager
def wired(wiring: Wiring) -> Iterator[None]:
    before, _thread.wiring = getattr(_thread, "wiring", None), wiring
    try:
        yield
    finally:
        _thread.wiring = before


@torch.library.custom_op("rewriter::eight_bit_linears", mutates_args=())
def eight_bit_linears(
    x: Tensor,
    norm: Sequence[Tensor | None],
    eps: float,
    rms: bool,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    gelus: Sequence[bool],
    exact_kernels: str,
    precision: str,
) -> list[Tensor]:
    """`norm` is empty, or holds the tensors of a `Norm`. With no wiring, as in exported code, all run in 8 bits."""

    def plainly(source: Input, layer: Layer) -> Tensor:
        return source.afresh(Multiplier(precision), layer, True)

    wiring = getattr(_thread, "wiring", None) or plainly
    source = Input(x, Norm(norm[0], norm[1], norm[2], norm[3], eps, rms) if norm else None)
    biases = [None if bias is None else bias.to(x.dtype) for bias in biases]
    with torch.autocast(x.device.type, enabled=False) if autocast_dtype(x.device) else nullcontext():
        results = [wiring(source, layer) for layer in map(Layer, weights, biases, gelus, exact_kernels.split("\n"))]
    return [y.reshape(*x.shape[:-1], y.size(-1)).contiguous() for y in results]


@eight_bit_linears.register_fake
def _(x: Tensor, norm: object, eps: float, rms: bool, weights: Sequence[Tensor], *rest: object) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], weight.size(0))) for weight in weights]
