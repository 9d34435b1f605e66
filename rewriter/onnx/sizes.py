"""Which sizes of an exported model stay open, what they are called, and what they must meet."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx import Graph
from torch.overrides import TorchFunctionMode

from rewriter._torch import pytree
from rewriter._torch.tensors import branched_on, size_hint, symbols_of
from rewriter.ir.nodes import operator_name, value

Axis = tuple[str, int]  # of an input
_WINDOWS = re.compile(r"pool|^conv|unfold|im2col|col2im")


def open_axes(tensors: Mapping[str, Tensor]) -> set[Axis]:
    """The trace fixes those again that the weights decide. An axis of 1 may be one that broadcasts."""
    return {(name, axis) for name, x in tensors.items() for axis, size in enumerate(x.shape) if size > 1}


def with_two_samples(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any] | None:
    """A trace would fix a batch of 1. None if the call has another."""

    def doubled(argument: Any) -> Any:
        if isinstance(argument, list) and len(argument) == 1 and isinstance(argument[0], list | tuple):
            is_a_grid = all(type(x) is int for x in pytree.tree_leaves(argument))
            return argument * 2 if is_a_grid else argument
        return pytree.tree_map_only(Tensor, lambda x: torch.cat([x, x]) if x.shape[:1] == (1,) else x, argument)

    first = next((x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.dim() > 1), None)
    if first is None or len(first) != 1:
        return None
    return tuple(map(doubled, args)), {name: doubled(x) for name, x in kwargs.items()}


def as_dynamic_shapes(tensors: Mapping[str, Tensor], axes: set[Axis]) -> tuple[dict[int, Any], ...]:
    return tuple({axis: Dim.AUTO for axis in range(x.dim()) if (name, axis) in axes} for name, x in tensors.items())


def pooled_over(graph: Graph) -> dict[str, str]:
    """The symbols that decide the size of a window, which ONNX has as an attribute. Each comes with its operator."""
    found: dict[str, str] = {}
    for node in (node for node in graph.nodes if _WINDOWS.search(operator_name(node)) and node.op == "call_function"):
        sizes = [x for x in pytree.tree_leaves(value(node.args[1:])) if not isinstance(x, Tensor)]
        if "adaptive" in operator_name(node) and any(symbols_of([x]) or x != 1 for x in sizes):
            sizes += value(node.args[0]).shape[-len(sizes) :]
        found |= dict.fromkeys(symbols_of(sizes), operator_name(node))
    return found


def _is_by_sample(argument: Any) -> bool:
    is_a_list = isinstance(argument, list | tuple) and len(argument) > 0
    return is_a_list and all(isinstance(x, list | tuple) and x == argument[0] for x in argument)


def grid_sizes(arguments: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The arguments that give the grid of some tokens, as `img_shapes` does, with their leaves.

    Each number above 1 is named after its place in one sample, since all samples have the same.
    """
    lengths = {size for x in pytree.tree_leaves(dict(arguments)) if isinstance(x, Tensor) for size in x.shape}
    found = {}
    for name, argument in arguments.items():
        numbers = pytree.tree_leaves(argument)
        if not isinstance(argument, list | tuple) or len(numbers) < 2 or any(type(x) is not int for x in numbers):
            continue
        is_by_sample = _is_by_sample(argument)
        sample = argument[0] if is_by_sample else argument
        grids = sample if isinstance(sample[0], list | tuple) else [sample]
        if sum(math.prod(pytree.tree_leaves(grid)) for grid in grids) in lengths:
            names = [f"{name}_{place}" if x > 1 else None for place, x in enumerate(pytree.tree_leaves(sample))]
            found[name] = names * (len(argument) if is_by_sample else 1)
    return found


class KeepingSizesOpen(TorchFunctionMode):
    """`torch.as_tensor` would read a size as a number."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.as_tensor and len(args) == 1 and isinstance(args[0], torch.SymInt):
            func, kwargs = torch.scalar_tensor, {**(kwargs or {}), "dtype": (kwargs or {}).get("dtype") or torch.int64}
        return func(*args, **(kwargs or {}))


class TableMakers:
    """A module that makes tables from numbers may call `int` on them, which only Dynamo traces as an open size."""

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        inside = {id(x) for block in blocks for x in block.modules()}
        self.modules = [x for x in model.children() if id(x) not in inside and not any(True for _ in x.parameters())]
        self._calls: dict[tuple[nn.Module, str], tuple[Any, Any]] = {}
        self._graphs: dict[tuple[nn.Module, str], tuple[nn.Module, _OfNumbers]] = {}

    def note(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        if not any(map(torch.is_tensor, leaves)) and any(map(_may_vary, leaves)):
            self._calls[module, repr((args, kwargs))] = args, kwargs
        return forward(*args, **kwargs)

    def capture(self) -> None:
        """One that cannot be captured so is traced as it is, and the remarks say which sizes that has fixed."""
        for key, (args, kwargs) in self._calls.items():
            of_numbers = _OfNumbers(key[0], args, kwargs)
            numbers = of_numbers.pick(args, kwargs)
            fixed: set[int] = set()
            with suppress(Exception):
                while key not in self._graphs:
                    shapes = (tuple(None if place in fixed else Dim.AUTO for place in range(len(numbers))),)
                    exported = torch.export.export(of_numbers, numbers, dynamic_shapes=shapes, strict=True)
                    branches = branched_on(sizes := value(exported.graph.find_nodes(op="placeholder"))[-len(numbers) :])
                    more = {place for place, size in enumerate(sizes) if symbols_of([size]) & branches.keys()}
                    if not more:
                        self._graphs[key] = exported.module(), of_numbers
                    fixed |= more

    def around(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        key = module, repr(pytree.tree_map(size_hint, (args, kwargs)))
        if key not in self._graphs:
            return forward(*args, **kwargs)
        graph, of_numbers = self._graphs[key]
        return graph(*of_numbers.pick(args, kwargs))


def _may_vary(x: Any) -> bool:
    return type(x) is int and x > 1


class _OfNumbers(nn.Module):
    def __init__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        super().__init__()
        self.module = module
        self.leaves, self.spec = pytree.tree_flatten((args, kwargs))
        self.sources: list[int] = []  # for each leaf, the one that it stands for: a sample's for the first sample's
        for argument in (*args, *kwargs.values()):
            samples, count = len(argument) if _is_by_sample(argument) else 1, len(pytree.tree_leaves(argument))
            self.sources += [len(self.sources) + place % (count // samples) for place in range(count)]
        self.places = [place for place in dict.fromkeys(self.sources) if _may_vary(self.leaves[place])]

    def pick(self, args: Any, kwargs: Any) -> tuple[Any, ...]:
        leaves = pytree.tree_leaves((args, kwargs))
        if any(leaves[source] != x for source, x in zip(self.sources, leaves, strict=True)):
            raise ValueError("the samples have other sizes")
        return tuple(leaves[place] for place in self.places)

    def forward(self, *numbers: int) -> Any:
        given = dict(zip(self.places, numbers, strict=True))
        args, kwargs = pytree.tree_unflatten([given.get(at, self.leaves[at]) for at in self.sources], self.spec)
        return type(self.module).forward(self.module, *args, **kwargs)
