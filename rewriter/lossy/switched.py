"""The operator that stands for the linears of one input. It asks the switch in force how each is to run.

Like blocks share a graph, but not which of their linears run in 8 bits. So that is read as the graph runs. The kernels
for either way are chosen when the graph is compiled, and their names are among the operator's arguments.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewriter.ops.numerics import autocast_dtype
from rewriter.ops.quantized import DTYPES, group_for, quantize, quantized_linear
from rewriter.plan.graph import PLAIN

LEAST_ROWS = 17  # with fewer, reading the weight is all the work; and CUDA's int8 matmul takes no fewer
FEW_ROWS = f"it has fewer than {LEAST_ROWS} rows, too few to gain"


class KernelNames(NamedTuple):
    """By op."""

    linear: str = PLAIN
    quantize: str = PLAIN
    quantized_linear: str = PLAIN


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    gelu: bool
    kernels: KernelNames = KernelNames()


@dataclass
class Input:
    """What the layers share. Each form of it is made when the first of them needs it."""

    x: Tensor
    precision: str
    norm: Sequence[Tensor | None] = ()  # as `quantize` takes it
    eps: float = 0.0
    rms: bool = False
    normed: Tensor | None = None
    _quantized: dict[int, Any] = field(default_factory=dict)  # by the rotation's group

    @property
    def rows(self) -> int:
        return self.x.shape[:-1].numel()

    def group(self, is_rotated: bool = True) -> int:
        return group_for(int(self.x.size(-1)), is_rotated)

    def times(
        self,
        layer: Layer,
        group: int,
        functions: Sequence[Callable[..., Any]] = (quantize, quantized_linear),
        copy: Sequence[Tensor] | None = None,
    ) -> Tensor:
        """In 8 bits, by the two ops or by kernels for them. `copy` is the layer's weight in 8 bits."""
        x = self.x
        if group not in self._quantized:
            self._quantized[group] = functions[0](x, list(self.norm), self.eps, self.rms, group, DTYPES[self.precision])
        weight = copy or (layer.weight.to(x), None)
        return functions[1](*self._quantized[group], *weight, layer.bias, layer.gelu, group, x.dtype)


def keeps_copies(x: Tensor) -> bool:
    """A CPU quantizes a weight as it reads it."""
    return not (x.is_cpu or x.is_meta)


Switch = Callable[[Input, Layer], Tensor]
current_switch: ContextVar[Switch | None] = ContextVar("current_switch", default=None)


def in_plain_forms(source: Input, layer: Layer) -> Tensor:
    return source.times(layer, source.group())


def through(switch: Switch, source: Input, layers: Sequence[Layer]) -> list[Tensor]:
    x = source.x
    layers = [layer if layer.bias is None else layer._replace(bias=layer.bias.to(x.dtype)) for layer in layers]
    results = [switch(source, layer) for layer in layers]
    return [y.reshape(*x.shape[:-1], y.size(-1)).contiguous() for y in results]


@torch.library.custom_op("rewriter::eight_bit_linears", mutates_args=())
def eight_bit_linears(
    x: Tensor,
    norm: Sequence[Tensor | None],
    eps: float,
    rms: bool,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    gelus: Sequence[bool],
    kernels: str,
    precision: str,
) -> list[Tensor]:
    """`kernels` has a line of names for each layer. With no switch, as in exported code, all run in 8 bits."""
    names = [KernelNames(*line.split("\t")) for line in kernels.split("\n")]
    source, layers = Input(x, precision, norm, eps, rms), list(map(Layer, weights, biases, gelus, names))
    with torch.autocast(x.device.type, enabled=False) if autocast_dtype(x.device) else nullcontext():
        return through(current_switch.get() or in_plain_forms, source, layers)


@eight_bit_linears.register_fake
def _(x: Tensor, norm: object, eps: float, rms: bool, weights: Sequence[Tensor], *rest: object) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], weight.size(0))) for weight in weights]
