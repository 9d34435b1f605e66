"""One graph on its way through the passes."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path

import torch
from torch.fx import Graph, GraphModule, Node

from rewriter.engine.log import GraphLog, Place

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
_NOT_THE_USERS = (Path(torch.__file__).parent, Path(__file__).parent.parent)


@dataclass
class Unit:
    module: GraphModule
    log: GraphLog
    module_paths: Mapping[int, str]  # by `id` of the region's submodules
    default_source: str

    @property
    def graph(self) -> Graph:
        return self.module.graph

    def place(self, line_of: Node, within: Iterable[Node] = ()) -> Place:
        """The user's source line of one node, in the innermost module that holds it and the others."""
        paths = [self._module(node).split(".") for node in (line_of, *within)]
        module = commonprefix(paths)  # noqa: RUF071 (of lists, so name by name)
        for file, line in reversed(_FRAME.findall(line_of.meta.get("stack_trace") or "")):
            if not any(Path(file).is_relative_to(folder) for folder in _NOT_THE_USERS):
                return Place(".".join(module), f"{file}:{line}")
        return Place(".".join(module), self.default_source)

    def _module(self, node: Node) -> str:
        # Dynamo keys the stack by `id`, with "@n" after it from a module's second call on.
        ids = (key.partition("@")[0] for key in reversed(node.meta.get("nn_module_stack", {})))
        paths = (self.module_paths.get(int(key)) for key in ids if key.isdigit())
        return next(filter(None, paths), "")
