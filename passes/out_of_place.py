"""Turns `x.mul_(y)` and its like into `x * y` where nothing else can see the write."""

from typing import Any

import torch
from torch.fx import Node

from rewriter.extend import Memory, Pass, Stage, Unit, aten, same_strides, source_of, value, written_by


def _twin(node: Node) -> Any:
    name, _, overload = node.target.__name__.partition(".")  # type: ignore[union-attr]
    twin = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
    return twin if name.endswith("_") and torch.Tag.pointwise in getattr(twin, "tags", ()) else None


def _is_private(write: Node, memory: Memory) -> bool:
    """Whether the old contents, and every earlier view of them, are dead after the write."""
    target = memory.of([write])
    earlier = [node for node in write.graph.nodes if node < write and memory.of([node]) & target]
    return Memory.INPUTS not in target and all(user <= write for node in earlier for user in node.users)


def _out_of_place(unit: Unit) -> None:
    memory = Memory(unit.graph)
    for node in unit.graph.nodes:
        if written_by(node) and (twin := _twin(node)) and _is_private(node, memory):
            old = value(source_of(node))
            with old.fake_mode:
                new = twin(*value(node.args), **value(node.kwargs))
            if new.dtype == old.dtype and same_strides(new, old):
                # The fake keeps its storage: aliasing that is assumed and not there only ever refuses.
                node.target = twin


out_of_place = Pass("out_of_place", Stage.NORMALIZE, _out_of_place)
