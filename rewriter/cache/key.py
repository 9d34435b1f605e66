"""The key of a graph: all that decides what is compiled from it, and no name that the model gave to anything."""

import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from rewriter._torch import HigherOrderOperator, OpOverload, pytree
from rewriter._torch.dispatch import outside_tracing
from rewriter._torch.operators import schema, sdpa_backends
from rewriter._torch.tensors import formula, is_ordinary, numbers_of, symbols_of
from rewriter.cache.disk import digest
from rewriter.ir.aliasing import reads_by_offset, storages, written_inputs
from rewriter.ir.edit import IN_AUTOCAST, SDPA_CHOICE
from rewriter.ir.effects import calls_in, is_foreign
from rewriter.ir.nodes import dtype_name, value
from rewriter.ir.unit import Unit
from rewriter.plan.graph import Names

_LITERALS = (type(None), type(...), int, float, complex, str, torch.dtype, torch.device, torch.layout)
_OPERATORS = (OpOverload, HigherOrderOperator, torch.memory_format, torch.nn.attention.SDPBackend)
_STABLE_HOMES = ("torch", "_operator", "math", "builtins", "rewriter")
_MOST_CONSTANTS = 1 << 20  # numbers in one tensor
_NOT_ORDINARY = "it takes a sparse tensor, or one of a class of its own"


class Unstorable(Exception):
    """Says why another process could not run this, or could not know whether it may."""


class Key(NamedTuple):
    digest: str
    traits: Mapping[str, str]  # some of what went into it, in words, to explain a miss
    why_local: str = ""  # why it holds only in this process, if so

    def including(self, more: object) -> str:
        return digest(self.digest, more)


def key_of(unit: Unit, needs: Mapping[str, str], *context: object) -> Key:
    """Graphs with one key compile to the same code, and to the same Plan but for its `Names`."""
    nodes = unit.graph.find_nodes(op="placeholder")
    inputs = value(nodes)
    wrappers = [(i, _wrapper(x)) for i, x in enumerate(inputs) if isinstance(x, Tensor) and not is_ordinary(x)]
    if symbols_of([node.meta.get("val") for node in unit.graph.nodes]) - symbols_of(inputs):
        raise Unstorable("it has a size that does not follow from those of its inputs")
    if any(storages(nodes[i]) & storages(nodes[:i] + nodes[i + 1 :]) for i in written_inputs(unit.graph)):
        raise Unstorable("it was compiled for inputs that share memory")
    if reads_by_offset(unit.graph):
        raise Unstorable("it depends on where in its storage a tensor begins")
    settings = {**needs, **_settings(inputs)}
    outline = [_numbered(column) for column in zip(*names_of(unit), strict=True)]  # which nodes have the same names
    traits = {node.meta["label"]: _kind_of(value(node)) for node in nodes if node.meta.get("label")}
    whole = digest(text_of(unit.module), outline, settings, context, *wrappers)
    return Key(whole, {**settings, **traits}, _NOT_ORDINARY if wrappers else "")


def _wrapper(x: Any) -> object:
    """A quantized weight, say: its class, its settings, and the tensors inside it."""
    if not symbols_of([x]):
        if is_ordinary(x):
            return list(_layouts([x]))
        with suppress(Exception):  # it is no wrapper, or its settings cannot be told apart
            names, settings = x.__tensor_flatten__()
            return id(type(x)), pickle.dumps(settings), [(name, _wrapper(getattr(x, name))) for name in names]
    raise Unstorable(_NOT_ORDINARY)


def names_of(unit: Unit) -> Names:
    places = ((unit.place(node), node.meta.get("label")) for node in unit.graph.nodes)
    return tuple((label or place.module, place.source) for place, label in places)


def text_of(module: GraphModule) -> str:
    """What it computes. Nodes and symbols are numbered as they come, since their names differ from trace to trace."""
    positions = {node: f"%{position}" for position, node in enumerate(module.graph.nodes)}

    def argument(x: Any) -> Any:
        return positions[x] if isinstance(x, Node) else _literal(x)

    def described(node: Node) -> object:
        notes = [node.meta.get(key) for key in ("is_weight", IN_AUTOCAST, SDPA_CHOICE)]
        if node.op == "get_attr":
            return _constant(attrgetter(str(node.target))(module))
        target = _literal(node.target) if node.op == "call_function" else node.op
        return target, notes, map_aggregate((node.args, node.kwargs), argument)

    given = [*module.graph.find_nodes(op="placeholder"), *filter(is_foreign, calls_in(module))]
    layouts = " ".join(_layouts(pytree.tree_leaves([node.meta.get("val") for node in given])))
    order: dict[str, int] = {}
    layouts = re.sub(r"\b[su]\d+", lambda name: f"{name[0][0]}{order.setdefault(name[0], len(order))}", layouts)
    return digest(list(map(described, module.graph.nodes)), layouts)


def _literal(x: Any) -> object:
    if isinstance(x, _LITERALS + _OPERATORS):
        return repr(schema(x)) if isinstance(x, OpOverload) else x.name() if isinstance(x, HigherOrderOperator) else x
    is_a_function = isinstance(x, FunctionType | BuiltinFunctionType)
    if is_a_function and str(x.__module__).partition(".")[0] in _STABLE_HOMES:
        return f"{x.__module__}.{x.__qualname__}"
    raise Unstorable(f"its graph holds a {type(x).__name__} object")


def _constant(x: Any) -> object:
    if isinstance(x, GraphModule):  # a branch
        return text_of(x)
    if type(x) is not Tensor or x.layout != torch.strided or x.numel() > _MOST_CONSTANTS:
        raise Unstorable(f"its graph holds a {type(x).__name__} that is no small constant")
    with outside_tracing():
        return x.dtype, x.device, x.shape, x.stride(), x.is_meta or x.tolist()


def _layouts(values: Sequence[Any]) -> Iterator[str]:
    for x in values:
        if isinstance(x, Tensor):
            yield repr((x.dtype, x.device, x.is_conj(), x.is_neg(), x.requires_grad and torch.is_grad_enabled()))
            yield from map(formula, numbers_of([x]))
        else:
            yield formula(x) if isinstance(x, torch.SymInt | int | float | str) else type(x).__name__


def _numbered(names: Sequence[str]) -> list[int]:
    order: dict[str, int] = {}
    return [order.setdefault(name, len(order)) for name in names]


def _kind_of(x: Any) -> str:
    if not isinstance(x, Tensor):
        return type(x).__name__
    return f"{dtype_name(x.dtype)}[{', '.join(str(n) if type(n) is int else 'any' for n in x.shape)}] on {x.device}"


def _settings(inputs: Sequence[Any]) -> dict[str, str]:
    devices = sorted({x.device.type for x in inputs if isinstance(x, Tensor)} - {"meta"})
    matmul = torch.backends.cuda.matmul
    settings = {
        "autocast": [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in devices],
        "grad mode": torch.is_grad_enabled(),
        "inference mode": torch.is_inference_mode_enabled(),
        "the demand for deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "the default dtype": torch.get_default_dtype(),
        "TF32": getattr(matmul, "fp32_precision", None) or matmul.allow_tf32,  # the second raises once the first is set
        "the number of threads": torch.get_num_threads(),
        "SDPA's kernels": sorted(backend.name for backend in sdpa_backends()),
    }
    return {name: str(setting) for name, setting in settings.items()}
