"""What it takes to trace a model with open sizes: a batch of 2, grids as inputs, and Dynamo for its tables."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx import Graph
from torch.overrides import TorchFunctionMode

from rewriter._torch import pytree
from rewriter._torch.tensors import size_hint, specialized_symbols, symbols_of
from rewriter.ir.nodes import operator_name, value

Axis = tuple[str, int]  # an input's name, and an index into its shape
_WINDOWS = re.compile(r"pool|^conv|unfold|im2col|col2im")


def with_two_samples(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any] | None:
    """The arguments with their one sample twice, since a trace would fix a batch of 1. None for any other batch."""

    def doubled(argument: Any) -> Any:
        if isinstance(argument, list) and len(argument) == 1 and isinstance(argument[0], list | tuple):
            is_a_grid = all(type(x) is int for x in pytree.tree_leaves(argument))
            return argument * 2 if is_a_grid else argument
        return pytree.tree_map_only(Tensor, lambda x: torch.cat([x, x]) if x.shape[:1] == (1,) else x, argument)

    first = next((x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.dim() > 1), None)
    if first is None or len(first) != 1:
        return None
    return tuple(map(doubled, args)), {name: doubled(x) for name, x in kwargs.items()}


def dynamic_shapes(tensors: Mapping[str, Tensor], axes: set[Axis]) -> tuple[dict[int, Any], ...]:
    return tuple({axis: Dim.AUTO for axis in range(x.dim()) if (name, axis) in axes} for name, x in tensors.items())


def window_symbols(graph: Graph) -> dict[str, str]:
    """The symbols that decide the size of a window, which ONNX has as an attribute. Each comes with its operator."""
    found: dict[str, str] = {}
    for node in (node for node in graph.nodes if _WINDOWS.search(operator_name(node)) and node.op == "call_function"):
        sizes = [x for x in pytree.tree_leaves(value(node.args[1:])) if not isinstance(x, Tensor)]
        if "adaptive" in operator_name(node) and any(symbols_of([x]) or x != 1 for x in sizes):
            sizes += value(node.args[0]).shape[-len(sizes) :]
        found |= dict.fromkeys(symbols_of(sizes), operator_name(node))
    return found


def is_grid(argument: Any, tensors: Iterable[Tensor]) -> bool:
    """Whether an argument gives the grid of the tokens of one of the tensors, as `img_shapes` does."""
    numbers = pytree.tree_leaves(argument)
    if not isinstance(argument, list | tuple) or len(numbers) < 2 or any(type(x) is not int for x in numbers):
        return False
    sample = argument[0] if _is_per_sample(argument) else argument
    grids = sample if isinstance(sample[0], list | tuple) else [sample]
    tokens = sum(math.prod(pytree.tree_leaves(grid)) for grid in grids)
    return any(tokens in x.shape for x in tensors)


def size_names(prefix: object, argument: Any) -> list[str | None]:
    """For each leaf, a name if it is an int above 1. That is its place in one sample, since all have the same."""
    leaves = pytree.tree_leaves(argument)
    period = len(leaves) // len(argument) if _is_per_sample(argument) else len(leaves)
    return [f"{prefix}_{place % period}" if _may_vary(x) else None for place, x in enumerate(leaves)]


def _is_per_sample(argument: Any) -> bool:
    is_a_list = isinstance(argument, list | tuple) and len(argument) > 0
    return is_a_list and all(isinstance(x, list | tuple) and x == argument[0] for x in argument)


def _may_vary(x: Any) -> bool:
    return type(x) is int and x > 1


class SymbolicAsTensor(TorchFunctionMode):
    """Keeps a size open through `torch.as_tensor`, which would read it as a number."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.as_tensor and len(args) == 1 and isinstance(args[0], torch.SymInt):
            func, kwargs = torch.scalar_tensor, {**(kwargs or {}), "dtype": (kwargs or {}).get("dtype") or torch.int64}
        return func(*args, **(kwargs or {}))


class TableModules:
    """The modules that make tables from ints. They may call `int`, which only Dynamo traces as an open size."""

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        inside = {id(x) for block in blocks for x in block.modules()}
        self.modules = [x for x in model.children() if id(x) not in inside and not list(x.parameters())]
        self._calls: dict[tuple[nn.Module, str], _IntCall] = {}
        self._graphs: dict[tuple[nn.Module, str], nn.Module] = {}

    def record(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        if not any(map(torch.is_tensor, leaves)) and any(map(_may_vary, leaves)):
            self._calls[module, repr((args, kwargs))] = _IntCall(module, args, kwargs)
        return forward(*args, **kwargs)

    def capture(self) -> None:
        for key, call in self._calls.items():
            with suppress(Exception):  # it is then traced with the model, and the remarks say which sizes that fixes
                self._graphs[key] = call.capture()

    def trace(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        key = module, repr(pytree.tree_map(size_hint, (args, kwargs)))
        if key not in self._graphs:
            return forward(*args, **kwargs)
        return self._graphs[key](*self._calls[key].sizes(pytree.tree_leaves((args, kwargs))).values())


class _IntCall(nn.Module):
    """A module's call as a function of the ints among its arguments that may vary."""

    def __init__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        super().__init__()
        self.module = module
        self.leaves, self.spec = pytree.tree_flatten((args, kwargs))
        self.names = [name for place, x in enumerate([*args, *kwargs.values()]) for name in size_names(place, x)]
        self.example = self.sizes(self.leaves)

    def sizes(self, leaves: Sequence[Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, x in zip(self.names, leaves, strict=True):
            if name and found.setdefault(name, x) != x:
                raise ValueError("the samples have other sizes")
        return found

    def forward(self, *sizes: int) -> Any:
        given: dict[str | None, int] = dict(zip(self.example, sizes, strict=True))
        leaves = [given.get(name, x) for name, x in zip(self.names, self.leaves, strict=True)]
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        return type(self.module).forward(self.module, *args, **kwargs)

    def capture(self) -> nn.Module:
        """Captures it with Dynamo, and again with those sizes fixed that the graph is specialized on."""
        example, fixed = tuple(self.example.values()), set[int]()
        while True:
            shapes = (tuple(None if place in fixed else Dim.AUTO for place in range(len(example))),)
            exported = torch.export.export(self, example, dynamic_shapes=shapes, strict=True)
            sizes = value(exported.graph.find_nodes(op="placeholder"))[-len(example) :]
            specialized = specialized_symbols(sizes).keys()
            if not (more := {place for place, size in enumerate(sizes) if symbols_of([size]) & specialized}):
                return exported.module()
            fixed |= more
