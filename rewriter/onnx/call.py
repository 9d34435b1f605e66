"""One call of a model as a function from named tensors to named tensors, which is all that an ONNX graph can be."""

import copy
import inspect
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor, nn

from rewriter._torch import pytree
from rewriter._torch.tensors import symbols_of
from rewriter.onnx.sizes import Axis, SymbolicAsTensor, is_grid, size_names


class Signature:
    """A call's inputs and results. It is no module, so torch.export does not take its tensors for the model's own."""

    def __init__(self, arguments: dict[str, Any], with_grids: bool) -> None:
        self.arguments = arguments
        self.tensors = {name: x for name, x in _named_leaves(arguments).items() if isinstance(x, Tensor)}
        self.results: dict[str, torch.dtype | type] = {}  # of the last call
        self._leaves, self._spec = pytree.tree_flatten(arguments)
        self._inputs: list[str | None] = []  # for each leaf, the input that gives it
        names = iter(self.tensors)
        for name, argument in arguments.items():
            if with_grids and is_grid(argument, self.tensors.values()):
                self._inputs += size_names(name, argument)
            else:
                self._inputs += (next(names) if isinstance(x, Tensor) else None for x in pytree.tree_leaves(argument))
        # Each number of a grid is passed as a tensor of that length, whose size the trace can leave open.
        leaves = zip(self._inputs, self._leaves, strict=True)
        self.grid_sizes = {name: x for name, x in leaves if name and name not in self.tensors}
        self.tensors |= {name: torch.zeros(x, dtype=torch.bool, device="cpu") for name, x in self.grid_sizes.items()}

    def bind(self, tensors: Sequence[Tensor]) -> list[Any]:
        """The arguments for these inputs. They are copies, since the model may write to them."""
        by_name = dict(zip(self.tensors, tensors, strict=True))

        def leaf(x: Any, name: str | None) -> Any:
            if name is None:
                return copy.deepcopy(x)
            return by_name[name].size(0) if name in self.grid_sizes else by_name[name].clone()

        return list(pytree.tree_unflatten(map(leaf, self._leaves, self._inputs), self._spec).values())

    def remarks(self, graph_inputs: Collection[object]) -> Iterator[str]:
        """What the file's inputs and outputs lack, or hold in another form."""
        open_grids = {name.rpartition("_")[0] for name in self.grid_sizes if name in graph_inputs}
        arguments = {name: x for name, x in self.arguments.items() if name not in open_grids}
        if baked := [f"{name}={textwrap.shorten(repr(x), 120)}" for name, x in _without_tensors(arguments)]:
            yield f"Arguments that are baked in: {', '.join(baked)}."
        if dropped := [name for name, kind in self.results.items() if isinstance(kind, type)]:
            yield f"Results that are not tensors are left out: {', '.join(dropped)}."
        kinds = [*((name, x.dtype) for name, x in self.tensors.items()), *self.results.items()]
        if pairs := [name for name, kind in kinds if isinstance(kind, torch.dtype) and kind.is_complex]:
            yield f"Complex tensors have a last axis of (real, imaginary): {', '.join(pairs)}."


class FlatCall(nn.Module):
    """Calls the model with its signature's tensors. Every other argument keeps the value that it had."""

    def __init__(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic: bool = False) -> None:
        super().__init__()
        if isinstance(args, Tensor | Mapping):
            raise TypeError(f"args must be a tuple of the model's arguments, not a {type(args).__name__}")
        self.model, self.keywords = model, list(kwargs)
        self.signature = Signature(_by_name(model, args, kwargs), with_grids=dynamic)
        self.dynamic_axes: set[Axis] = set()
        if dynamic:  # The trace fixes those again that the weights decide. An axis of 1 may be one that broadcasts.
            tensors = self.signature.tensors.items()
            self.dynamic_axes = {(name, axis) for name, x in tensors for axis, size in enumerate(x.shape) if size > 1}

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        values = self.signature.bind(tensors)
        positional = len(values) - len(self.keywords)
        with SymbolicAsTensor() if symbols_of(tensors) else nullcontext():
            result = self.model(*values[:positional], **dict(zip(self.keywords, values[positional:], strict=True)))
        results = _named_leaves(result if isinstance(result, Mapping) else {"output": result})
        self.signature.results = {name: x.dtype if isinstance(x, Tensor) else type(x) for name, x in results.items()}
        return tuple(x for x in results.values() if isinstance(x, Tensor))


def unique_name(name: str, taken: Collection[object]) -> str:
    numbered = (f"{name}_{number}" for number in count(2))
    return next(x for x in chain([name], numbered) if x not in taken)


def _by_name(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += (f"input_{index}" for index in range(len(names), len(args)))
    return dict(**dict(zip(names, args, strict=False)), **kwargs)


def _named_leaves(tree: Mapping[Any, Any]) -> dict[str, Any]:
    """The leaves other than None, by path, as in `tables_0`."""
    leaves: dict[str, Any] = {}
    for path, leaf in pytree.tree_leaves_with_path(dict(tree)):
        if leaf is not None:
            leaves[unique_name("_".join(re.findall(r"\w+", pytree.keystr(path))), leaves)] = leaf
    return leaves


def _without_tensors(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, argument in arguments.items():
        if any(isinstance(x, Tensor) for x in pytree.tree_leaves(argument)):
            yield from ((path, x) for path, x in _named_leaves({name: argument}).items() if not isinstance(x, Tensor))
        else:
            yield name, argument
