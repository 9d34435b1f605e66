"""Traces that differ in something that no graph shows, such as a layer's index or name, share one compiled graph."""

from collections.abc import Hashable
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from rewriter.engine.edit import IN_AUTOCAST, SDPA_CHOICE
from rewriter.engine.nodes import value
from rewriter.engine.unit import Unit
from rewriter.measure.check import Compiled
from rewriter.options import Options
from rewriter.plan.cache import digest
from rewriter.torch_internals.operators import sdpa_backends
from rewriter.torch_internals.tensors import Conditions, conditions_on, is_ordinary, meets, symbolic_layouts, symbols_of

_everyones: WeakSet["SharedGraphs"] = WeakSet()


class _Known(NamedTuple):
    graph: Compiled
    conditions: Conditions  # on the sizes, which passes and the backend have added to


class SharedGraphs:
    """Those of one class of region in one model. Another model's are used too, if it has the same options."""

    def __init__(self, kind: type, options: Options) -> None:
        self._known: dict[Hashable, list[_Known]] = {}
        rules = [rule if vars(rule) else type(rule) for rule in options.rules]
        choices = options.platform, options.backend, options.disable, options.kernels, options.chip, options.checks
        self._owner = (kind, rules, choices) if options.is_for_real else self
        _everyones.add(self)

    def find(self, key: Hashable, inputs: list[Any], size: int) -> Compiled | None:
        for owner in (self, *(x for x in list(_everyones) if x is not self and x._owner == self._owner)):
            for graph, conditions in owner._known.get(key, ()):
                if graph.suits(size) and not graph.is_at_fault and meets(inputs, conditions):
                    return graph
        return None

    def add(self, key: Hashable, inputs: list[Any], graph: Compiled) -> None:
        if key is not None and graph.effects and not graph.effects.written:  # a backend's code may assume overlaps
            self._known.setdefault(key, []).append(_Known(graph, conditions_on(inputs)))

    def clear(self) -> None:
        self._known.clear()


def key_of(unit: Unit, *context: object) -> Hashable:
    """The same for graphs that compile to the same code with the same Plan. None if that cannot be told."""
    nodes = list(unit.graph.nodes)
    inputs = value(unit.graph.find_nodes(op="placeholder"))
    if unit.graph.find_nodes(op="get_attr") and not all(map(_is_small_constant, _constants(unit))):
        return None
    if not all(is_ordinary(x) for x in inputs if isinstance(x, torch.Tensor)):
        return None
    if symbols_of([node.meta.get("val") for node in nodes]) - symbols_of(inputs):
        return None  # a pass may have guarded on a number that is read from a tensor, and no condition could hold that
    positions = {node: f"%{position}" for position, node in enumerate(nodes)}

    def described(node: Node) -> object:
        notes = [node.meta.get(key) for key in ("label", "is_weight", IN_AUTOCAST, SDPA_CHOICE)]
        if node.op != "call_function":
            return node.op, notes, map_arg(node.args, positions.get)
        return node.target, notes, map_arg((node.args, node.kwargs), positions.get), unit.place(node)

    constants = [(x.dtype, x.device, x.shape, x.tolist()) for x in _constants(unit)]
    return digest(list(map(described, nodes)), symbolic_layouts(inputs), constants, _settings(inputs), context)


def _constants(unit: Unit) -> list[Any]:
    return [getattr(unit.module, node.target) for node in unit.graph.find_nodes(op="get_attr")]


def _is_small_constant(x: Any) -> bool:
    return type(x) is torch.Tensor and x.is_cpu and x.numel() <= 1024


def _settings(inputs: list[Any]) -> object:
    devices = sorted({x.device.type for x in inputs if isinstance(x, torch.Tensor)} - {"meta"})
    autocast = [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in devices]
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.are_deterministic_algorithms_enabled()
    precision = torch.get_default_dtype(), torch.backends.cuda.matmul.allow_tf32
    return autocast, modes, precision, torch.get_num_threads(), sdpa_backends()
