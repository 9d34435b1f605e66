"""One graph on its way through the passes."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from os.path import commonprefix
from pathlib import Path

import torch
from torch.fx import Graph, GraphModule, Node

from rewriter._torch import OpOverload
from rewriter.ir.edit import SITES, copy_of
from rewriter.ir.listing import describe
from rewriter.plan.graph import Place, Plan

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
NOT_THE_USERS = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parent.parent}{os.sep}")


@dataclass
class Unit:
    """What a pass works on: a unit of compilation, which is one graph together with its Plan."""

    module: GraphModule
    plan: Plan
    module_paths: Mapping[int, str]  # by `id` of the region's submodules
    default_source: str
    snapshots: dict[str, GraphModule] | None = None  # the graph after each stage, if those are kept
    is_block: bool = False
    is_a_piece: bool = False  # of a region with a graph break

    @property
    def graph(self) -> Graph:
        return self.module.graph

    def copy(self) -> "Unit":
        """The graph as it is now, with a Plan of its own that holds only its matches."""
        twins = dict(zip(self.plan.matches, deepcopy(self.plan.matches), strict=True))
        copy = replace(self, module=copy_of(self.module), plan=Plan(matches=list(twins.values())), snapshots=None)
        for node in copy.graph.nodes:
            node.meta[SITES] = [twins[site] for site in node.meta.get(SITES, ())]
        return copy

    def snapshot(self, name: str) -> None:
        calls = (node.target for node in self.graph.nodes if isinstance(node.target, OpOverload))
        self.plan.operators[name] = dict(Counter(str(target).rpartition(".")[0] for target in calls))
        if self.snapshots is not None:
            self.snapshots[name] = copy = copy_of(self.module)
            places = map(self.place, self.graph.nodes)
            self.plan.listings[name] = list(map(partial(describe, self.plan), copy.graph.nodes, places))

    def place(self, line_of: Node, within: Iterable[Node] = ()) -> Place:
        """The user's source line of one node, in the innermost module that holds it and the others."""
        paths = [self._module(node).split(".") for node in (line_of, *within)]
        module = commonprefix(paths)  # noqa: RUF071 (of lists, so name by name)
        for file, line in reversed(_FRAME.findall(line_of.meta.get("stack_trace") or "")):
            if not file.startswith(NOT_THE_USERS):
                return Place(".".join(module), f"{file}:{line}")
        return Place(".".join(module), self.default_source)

    def _module(self, node: Node) -> str:
        # Dynamo keys the stack by `id`, with "@n" after it from a module's second call on.
        ids = (key.partition("@")[0] for key in reversed(node.meta.get("nn_module_stack", {})))
        paths = (self.module_paths.get(int(key)) for key in ids if key.isdigit())
        return next(filter(None, paths), "")
