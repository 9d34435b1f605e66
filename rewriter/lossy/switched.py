"""The operators that stand for the linears of one input, and for an attention. They ask the switch how to run.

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
from rewriter.ops.quantized import DTYPES, group_for, quantize, quantized_attention, quantized_linear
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
    precision: str  # a key of DTYPES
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


class Switch:
    """With no other in force, as in exported code, all runs in 8 bits, in the plain forms."""

    def linear(self, source: Input, layer: Layer) -> Tensor:
        return source.times(layer, source.group())

    def attention(self, operands: Sequence[Any], number: int, exact_kernel: str, kernel: str) -> Tensor:
        return quantized_attention.plain(*operands)


ALWAYS_ON = Switch()
current_switch = ContextVar("current_switch", default=ALWAYS_ON)


def through(linear: Callable[[Input, Layer], Tensor], source: Input, layers: Sequence[Layer]) -> list[Tensor]:
    x = source.x
    layers = [layer if layer.bias is None else layer._replace(bias=layer.bias.to(x.dtype)) for layer in layers]
    results = [linear(source, layer) for layer in layers]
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
    """`kernels` has a line of names for each layer."""
    names = [KernelNames(*line.split("\t")) for line in kernels.split("\n")]
    source, layers = Input(x, precision, norm, eps, rms), list(map(Layer, weights, biases, gelus, names))
    with torch.autocast(x.device.type, enabled=False) if autocast_dtype(x.device) else nullcontext():
        return through(current_switch.get().linear, source, layers)


@eight_bit_linears.register_fake
def _(x: Tensor, norm: object, eps: float, rms: bool, weights: Sequence[Tensor], *rest: object) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], weight.size(0))) for weight in weights]


@torch.library.custom_op("rewriter::eight_bit_attention", mutates_args=())
def eight_bit_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    heads_first: bool,
    number: int,
    exact_kernel: str,
    kernel: str,
) -> Tensor:
    """`number` tells it from the graph's other attentions."""
    operands = query, key, value, mask, scale, causal, heads_first
    with torch.autocast(query.device.type, enabled=False) if autocast_dtype(query.device) else nullcontext():
        result, out = current_switch.get().attention(operands, number, exact_kernel, kernel), torch.empty_like(query)
    return result if result.stride() == out.stride() else out.copy_(result)


@eight_bit_attention.register_fake
def _(query: Tensor, *rest: object) -> Tensor:
    return torch.empty_like(query)
