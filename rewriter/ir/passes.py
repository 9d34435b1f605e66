"""A pass, the stage in which it runs, and the running of passes."""

import inspect
import operator
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node, map_arg

from rewriter._torch import HigherOrderOperator, OpOverload, pytree
from rewriter._torch.tensors import fake_mode, symbolically
from rewriter.errors import RewriteError, summary
from rewriter.ir.edit import ORIGIN, check
from rewriter.ir.nodes import is_tensor, value
from rewriter.ir.unit import Unit
from rewriter.plan.graph import SNAPSHOTS, PassRun


class Stage(IntEnum):
    NORMALIZE = 1  # exact clean-ups that leave rules less to know
    RECOGNIZE = 2  # subgraphs become ops
    FUSE = 3  # each op is one fused node, and passes work around them; a `Fusion` needs kernels, and so comes later
    LOWER = 4  # groups of ops, and then single ops, become a platform's kernels


@dataclass(frozen=True)
class Pass:
    """`run` edits `unit.graph` in place. It may be called on several copies of one graph."""

    name: str
    stage: Stage
    run: Callable[[Unit], None]
    about: str = ""  # by default, the first line of the docstring of `run`
    is_own: bool = field(default=False, kw_only=True)  # it was given in `passes=`

    @property
    def summary(self) -> str:
        function = getattr(self.run, "func", self.run)  # of a `partial`
        of_module = "" if self.is_own else inspect.getdoc(inspect.getmodule(function))
        return (self.about or inspect.getdoc(function) or of_module or "").partition("\n")[0]


def run_passes(unit: Unit, passes: Sequence[Pass], since: Stage = Stage.NORMALIZE, until: Stage = Stage.LOWER) -> None:
    """Stage by stage, and within a stage in the given order."""
    if since == Stage.NORMALIZE:
        unit.snapshot(SNAPSHOTS[0])
    for stage in list(Stage)[since - 1 : until]:
        for step in passes:
            if step.stage == stage:
                _run(step, unit)
        if stage == Stage.NORMALIZE:  # sites are named by the nodes of this graph
            for node in unit.graph.nodes:
                node.meta[ORIGIN] = node.name
        unit.snapshot(SNAPSHOTS[stage])
    unit.module.recompile()


def _run(step: Pass, unit: Unit) -> None:
    before, start = _calls(unit.graph), time.perf_counter()
    try:
        step.run(unit)
        seconds, after = time.perf_counter() - start, _calls(unit.graph)
        added, changed = after.keys() - before.keys(), _changed(before, after)
        if step.is_own:
            _infer_values(sorted({*added, *changed}))
        check(unit.graph)
    except Exception as error:
        raise RewriteError(f"the pass {step.name} failed: {summary(error)}") from error
    counts = len(added) + len(changed), len(before.keys() - after.keys()) + len(changed)
    unit.plan.passes.append(PassRun(step.stage.name.lower(), step.name, seconds, *counts, step.is_own))


def _calls(graph: Graph) -> dict[Node, Any]:
    return {node: (node.target, node.args, node.kwargs) for node in graph.nodes}


def _changed(before: Mapping[Node, Any], after: Mapping[Node, Any]) -> list[Node]:
    """The nodes that were edited in place. One that only reads a new node instead of an old one is no edit itself."""

    def without_operands(call: Any) -> Any:
        return call[0], map_arg(call[1:], lambda node: None)

    edited = [node for node, call in before.items() if node in after and after[node] != call]
    if before.keys() == after.keys():
        return edited
    return [node for node in edited if without_operands(before[node]) != without_operands(after[node])]


def _infer_values(nodes: Sequence[Node]) -> None:
    """So that a user's pass may edit the graph with torch.fx's own methods, which know nothing of fake values."""
    for node in nodes:
        inputs = value(node.graph.find_nodes(op="placeholder"))
        if node.op == "get_attr":
            constant = operator.attrgetter(str(node.target))(node.graph.owning_module)
            node.meta["val"] = pytree.tree_map_only(
                Tensor, partial(fake_mode(inputs).from_tensor, static_shapes=True), constant
            )
        elif node.op == "call_function" and callable(node.target):
            args, kwargs = value((node.args, node.kwargs))
            with symbolically(*inputs):
                node.meta["val"] = node.target(*args, **kwargs)
        # Nothing would tell what any other call writes to.
        is_known = isinstance(node.target, OpOverload | HigherOrderOperator) or node.target is operator.getitem
        if node.op.startswith("call_") and not is_known and (is_tensor(node) or node.op != "call_function"):
            raise TypeError(f"{node.name} must call one overload of an operator, such as aten.relu.default")
