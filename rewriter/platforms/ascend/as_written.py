"""Passes that keep a model's own code where it needs fewer launches than an op's plain form."""

from collections.abc import Iterable

import torch
from torch.fx import Node

from rewriter.ir.aliasing import is_pure, storages, writes
from rewriter.ir.edit import ORIGIN, copy_of, erase_unused
from rewriter.ir.nodes import aten, is_tensor, value
from rewriter.ir.passes import Pass, Stage
from rewriter.ir.unit import Unit
from rewriter.plan.graph import PLAIN

_UNFUSED_SDPA = 10  # launches, at least; where it could be fused, a kernel has taken it


def passes() -> list[Pass]:
    originals: dict[str, Node] = {}

    def remember(unit: Unit) -> None:
        """Keeps a copy of the graph from before the rules, for the pass `as_written`."""
        copies = copy_of(unit.module).graph.nodes
        originals.update({node.name: copy for node, copy in zip(unit.graph.nodes, copies, strict=True)})
        for name, copy in originals.items():
            copy.meta[ORIGIN] = name

    def restore(unit: Unit) -> None:
        """Puts the model's own code back where every kernel declined and the plain form would launch more."""
        # Or else the code might read its operands too late, or spell out the sizes of whole tensors.
        if originals and not writes(unit.graph) and not unit.plan.split:
            for site in unit.plan.matches:
                if site.kernel == PLAIN and site.declined and site.nodes and not site.inner_kernels:
                    _restore(unit, originals[site.nodes[-1]])

    return [Pass("remember_as_written", Stage.NORMALIZE, remember), Pass("as_written", Stage.LOWER, restore)]


def _restore(unit: Unit, original: Node) -> None:
    live = {node.meta[ORIGIN]: node for node in unit.graph.nodes if ORIGIN in node.meta}
    result = live.get(original.meta[ORIGIN])
    if result is None or not is_tensor(result):  # a larger site has taken it in
        return
    operands = {name: node for name, node in live.items() if node < result}
    written, plain = _made_for(original, operands), _made_for(result, operands)
    # An NPU is short of complex arithmetic, which is worth some launches to avoid, unless for float64.
    is_worse = any(map(_is_complex, written)) and value(result).dtype != torch.float64
    if all(map(is_pure, written)) and not is_worse and _launches(written) < _launches(plain):
        with unit.graph.inserting_before(result):
            for node in written:
                operands[node.meta[ORIGIN]] = unit.graph.node_copy(node, lambda arg: operands[arg.meta[ORIGIN]])
        result.replace_all_uses_with(operands[original.meta[ORIGIN]])
        erase_unused([result])


def _made_for(result: Node, operands: dict[str, Node]) -> list[Node]:
    found, pending = set(), [result]
    while pending:
        if (node := pending.pop()) not in found and node.meta.get(ORIGIN) not in operands:
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def _is_complex(node: Node) -> bool:
    return is_tensor(node) and torch.is_complex(value(node))


def _launches(nodes: Iterable[Node]) -> int:
    fresh = [node for node in nodes if storages(node) - storages(node.all_input_nodes)]
    return sum(map(_cost, fresh))


def _cost(node: Node) -> int:
    if node.target in (aten.cat.default, aten.stack.default):  # CANN first copies each strided part
        return 1 + sum(not part.is_contiguous() for part in value(node.args[0]))
    return _UNFUSED_SDPA if node.target == aten.scaled_dot_product_attention.default else 1
