"""What an op's sample calls are made from. `rewriter doctor --check` and the tests run kernels on them."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewriter._torch import pytree

SIZES = [(2, 77, 3, 64), (1, 1024, 4, 128)]  # batch, tokens, heads, head size
PAIRINGS = {"interleaved": True, "halves": False}  # of RoPE's channels


class Sample(NamedTuple):
    arguments: tuple[Any, ...]
    note: str = ""
    function: Callable[..., Any] | None = None  # takes them instead of the op, if a kernel looks at what precedes it
    exact: Callable[..., Any] | None = None  # what a lossy op approximates


class Case:
    """A sample as a function of its tensors alone, which can be traced."""

    def __init__(self, op: Any, sample: Sample) -> None:
        self.op, self._function = op, sample.function or op
        self._exact = sample.exact or self._function
        self._leaves, self._spec = pytree.tree_flatten(sample.arguments)
        self.tensors = [x for x in self._leaves if isinstance(x, Tensor)]
        self.label = ", ".join(filter(None, ["x".join(map(str, self.tensors[0].shape)), sample.note]))

    def __call__(self, *tensors: Tensor) -> Any:
        return self._function(*self._arguments(tensors))

    def exactly(self) -> Any:
        """In fp64 on the CPU."""
        return self._exact(
            *self._arguments(x.cpu().double() if x.is_floating_point() else x.cpu() for x in self.tensors)
        )

    def _arguments(self, tensors: Iterable[Tensor]) -> Any:
        given = iter(tensors)
        return pytree.tree_unflatten([next(given) if isinstance(x, Tensor) else x for x in self._leaves], self._spec)


class Draw:
    """Draws random tensors for one size of model. The same ones come on every device."""

    def __init__(self, size: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device) -> None:
        self.batch, self.tokens, self.heads, self.head_size = size
        self.width = self.heads * self.head_size
        self._dtype, self._device, self._generator = dtype, device, torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device, self._dtype)

    def weight(self, outputs: int, inputs: int) -> Tensor:
        return self(outputs, inputs) * inputs**-0.5

    def rows(self, tokens: int | None = None) -> Tensor:
        return self(self.batch, tokens or self.tokens, self.width)

    def by_head(self, tokens: int | None = None) -> Tensor:
        return self(self.batch, tokens or self.tokens, self.heads, self.head_size)

    def tables(self) -> tuple[Tensor, Tensor]:
        angles = self(self.tokens, 1, self.head_size).float()
        return angles.cos(), angles.sin()

    def choice(self) -> Tensor:
        return self(self.batch, self.tokens, 1) > 0

    def two_rows(self) -> list[Tensor]:
        return [self.rows(1), self(1, 1, self.width)]
