"""Finds out how the time of each graph divides among its ops, before and after the rewrite.

Each form of a graph is stepped through on the real inputs, and each node is timed. A backend merges the light nodes
into loops of its own, so those share what is left of the compiled graph's time, in proportion to their times.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from rewriter import ops
from rewriter._torch import TorchDispatchMode
from rewriter._torch.tensors import new_fake_mode
from rewriter.ir.edit import KERNEL, ORIGIN, SITES, WITHIN
from rewriter.numerics.check import Compiled
from rewriter.numerics.snapshot import Replay
from rewriter.ops.op import Op
from rewriter.plan.graph import NO_BACKEND, PLAIN, Group, Plan, Site
from rewriter.plan.precision import PRECISIONS
from rewriter.reports.profile import OTHER, OUTSIDE, OpTime
from rewriter.timing.race import seconds_of
from rewriter.timing.stepping import Seconds, Watched, is_heavy, step_through


@dataclass
class _Row:
    after: float = 0.0
    before: float = 0.0
    flops: int = 0
    kernels: set[str] = field(default_factory=set)


@dataclass
class Profiler:
    device: torch.device
    rounds: int
    is_recording: bool = False
    _paces: list[float] = field(default_factory=list)
    _calls: Counter[Hashable] = field(default_factory=Counter)
    _rows: dict[Hashable, Mapping[str, _Row]] = field(default_factory=dict)

    def run_graph(self, region: str, graph: Compiled, inputs: Sequence[Any]) -> Any:
        """Like blocks are measured once. A graph that must run exactly once, such as one with a collective, is not."""
        if self.is_recording and graph.snapshots and graph.effects and not graph.effects.unrepeatable:
            key = graph.plan, tuple(x.shape if isinstance(x, Tensor) else x for x in inputs)
            if key not in self._rows:
                self._rows[key] = self._measure(graph, inputs)
            self._calls[key] += 1
        return graph(inputs)

    def op_times(self, before: float, after: float) -> list[OpTime]:
        """They add up to these times of one call of the model. The longest op comes first, and the remainder last."""
        totals: dict[str, _Row] = defaultdict(_Row)
        for key, calls in self._calls.items():
            for op, row in self._rows[key].items():
                total = totals[op]
                total.after, total.before = total.after + calls * row.after, total.before + calls * row.before
                total.flops, total.kernels = total.flops + calls * row.flops, total.kernels | row.kernels
        inside_after, inside_before = sum(x.after for x in totals.values()), sum(x.before for x in totals.values())
        # Stepping through a graph is slower than running it, so the steps may add up to more than the call.
        of_after, of_before = min(1, after / (inside_after or 1)), min(1, before / (inside_before or 1))
        times = (
            OpTime(op, x.after * of_after, x.before * of_before, x.flops, sorted(x.kernels)) for op, x in totals.items()
        )
        rest = OpTime(OUTSIDE, max(after - inside_after, 0), max(before - inside_before, 0), 0, [])
        return [*sorted(times, key=lambda time: -time.seconds), rest]

    def _measure(self, graph: Compiled, inputs: Sequence[Any]) -> dict[str, _Row]:
        assert graph.snapshots
        plan, replay = graph.plan, graph.replay(inputs)
        forms = graph.snapshots["normalized"], graph.snapshots["lowered" if graph.rewrite else "normalized"]
        rounds = [[self._step_through(form, replay) for form in forms] for _ in range(self.rounds)]
        before, after = (
            {node: statistics.median(each[node] for each in times) for node in times[0]}
            for times in zip(*rounds, strict=True)
        )
        if not graph.rewrite or not plan.changes_anything:  # the two would differ by noise alone
            after = dict(before)
        elif plan.backend not in ("", NO_BACKEND):
            light = [node for node in after if not is_heavy(node.target)]
            left = statistics.median(self._light_seconds(graph, replay) for _ in range(self.rounds))
            factor = min(1, left / (sum(after[node] for node in light) or 1))
            after |= {node: after[node] * factor for node in light}
        replay.rewind()
        rows = _by_op(plan, before, after)
        for op, flops in _flops(graph.snapshots["fused" if graph.rewrite else "normalized"], inputs).items():
            rows[op].flops = flops
        return rows

    def _step_through(self, module: GraphModule, replay: Replay) -> Seconds:
        seconds: Seconds = {}
        replay.run(partial(step_through, module, self.device, self._paces, seconds))
        return seconds

    def _light_seconds(self, graph: Compiled, replay: Replay) -> float:
        """Both times come from one run, since the difference between two runs would be noise."""
        replay.rewind()
        with _HeavyCalls(self.device) as heavy:
            total = seconds_of(partial(graph, replay.inputs), self.device)
        return total - heavy.seconds


def _by_op(plan: Plan, before: Seconds, after: Seconds) -> dict[str, _Row]:
    rows: dict[str, _Row] = defaultdict(_Row)
    site_at = {name: site for site in (*plan.other_sites, *plan.matches) for name in site.nodes}  # the largest wins
    earlier: dict[Site | None, float] = defaultdict(float)

    def row_of(node: Node, site: Site | None) -> _Row:
        row = rows[site.op if site else ops.linear.name if node.target == ops.linear.target else OTHER]
        row.kernels |= {site.kernel, *site.inner_kernels} if site else {PLAIN}
        return row

    for node, seconds in before.items():
        row_of(node, site := site_at.get(node.name)).before += seconds
        earlier[site] += seconds
    for node, seconds in after.items():
        site = (node.meta.get(WITHIN) or [site_at.get(node.meta.get(ORIGIN, node.name))])[0]
        # The members of a fusion, or of a group of 8-bit linears, share its time as they shared theirs before.
        members = [plan.matches[index] for index in site.members] if isinstance(site, Group) else []
        members = members or (node.meta.get(SITES, []) if node.meta.get(KERNEL) in PRECISIONS else [])
        for member in members:
            row_of(node, member).after += seconds * earlier[member] / (sum(earlier[each] for each in members) or 1)
        if not members:
            row_of(node, site).after += seconds
    return rows


def _flops(module: GraphModule, inputs: Sequence[Any]) -> Counter[str]:
    """From this call's sizes. It is empty for a graph that cannot run on fake tensors."""
    flops: Counter[str] = Counter()

    def counted(node: Node, call: "partial[Any]") -> Any:
        if op := ops.linear if node.target == ops.linear.target else Op.of(node):
            flops[op.name] += op.flops(**dict(zip(op.parameters, call.args, strict=False)), **call.keywords)
        return call()

    with suppress(Exception), new_fake_mode() as mode:
        Watched(module, counted).run(*(mode.from_tensor(x) if isinstance(x, Tensor) else x for x in inputs))
        return flops
    return Counter()


class _HeavyCalls(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self.seconds = device, 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_heavy(op):
            return op(*args, **(kwargs or {}))
        results = []
        self.seconds += seconds_of(lambda: results.append(op(*args, **(kwargs or {}))), self._device)
        return results[0]
