"""Pickles graphs and what backends have built. It never takes a module or a weight along."""

import io
import pickle
from collections.abc import Callable, Sequence
from functools import reduce
from operator import attrgetter
from types import MethodType
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from rewriter._torch import OpOverload
from rewriter._torch.backend_code import EXAMPLE_INPUTS, BackendCode, InductorCode
from rewriter._torch.dispatch import has_kernel
from rewriter._torch.operators import HigherOrderOperator
from rewriter.cache.disk import as_file
from rewriter.cache.key import Unstorable


def dumps(thing: Any) -> bytes:
    _Pickler(buffer := io.BytesIO()).dump(thing)
    return buffer.getvalue()


def loads(pickled: bytes, example_inputs: Callable[[], Sequence[Any]]) -> Any:
    """Some code is set up by a backend, which needs the inputs that it will get."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return example_inputs()

    return Unpickler(io.BytesIO(pickled)).load()


class _Pickler(pickle.Pickler):
    def persistent_id(self, x: Any) -> str | None:
        return "example inputs" if x is EXAMPLE_INPUTS else None

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, GraphModule):
            nodes, parts = list(x.graph.nodes), [node.target for node in x.graph.find_nodes(op="get_attr")]
            return _graph, ([_record(node) for node in nodes], {name: attrgetter(name)(x) for name in parts})
        if isinstance(x, MethodType) and isinstance(x.__self__, GraphModule):
            return getattr, (x.__self__, "forward")  # it has another name until its first call
        if isinstance(x, OpOverload):
            is_own = x.namespace not in ("aten", "prims", "rewriter", "npu", "mindiesd")
            if is_own and has_kernel(x, "CompositeImplicitAutograd"):
                raise Unstorable(f"a backend takes {x} apart, and nothing would tell if its code changed")
            return _operator, (str(x),)
        if isinstance(x, HigherOrderOperator):
            return _operator, (f"higher_order.{x.name()}",)
        if isinstance(x, BackendCode):
            return _itself, (x.stored(),)
        if isinstance(x, InductorCode):
            return _inductors, (x.source, x.libraries, x.names)
        if isinstance(x, torch.nn.Module | torch.nn.Parameter):
            raise Unstorable(f"it holds a {type(x).__name__}")
        return NotImplemented


def _record(node: Node) -> tuple[Any, ...]:
    refer: Any = _Reference
    args, kwargs = map_arg((node.args, dict(node.kwargs)), refer)
    return node.name, node.op, node.target, args, dict(kwargs)


class _Reference:
    def __init__(self, node: Node) -> None:
        self.name = node.name


def _graph(records: list[Any], parts: dict[str, Any]) -> GraphModule:
    graph, nodes = Graph(), dict[str, Node]()
    for name, op, target, *arguments in records:
        args, kwargs = map_aggregate(tuple(arguments), lambda x: nodes[x.name] if isinstance(x, _Reference) else x)
        nodes[name] = graph.create_node(op, target, args, kwargs, name)
    return GraphModule(parts, graph)


def _operator(name: str) -> Any:
    return reduce(getattr, name.split("."), torch.ops)


def _itself(x: Any) -> Any:
    return x


def _inductors(*fields: Any) -> Any:
    return InductorCode(*fields).loaded(as_file)
