"""The walk from a value back to its sources, for patterns that evaluate what lies between."""

from collections.abc import Callable

from torch.fx import Node


def path_to(
    term: Node, is_source: Callable[[Node], bool], inputs: Callable[[Node], list[Node]], limit: int
) -> set[Node] | None:
    """The nodes that make `term` out of sources alone. None if one has no `inputs`, or they exceed `limit`."""
    path: set[Node] = set()
    pending = [term]
    while pending:
        if (node := pending.pop()) not in path and not is_source(node):
            if len(path) == limit or not (operands := inputs(node)):
                return None
            path.add(node)
            pending += operands
    return path
