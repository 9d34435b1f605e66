"""Chooses kernels by timing them on a graph's real call. The times are cached, so a later process only reads them."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

import rewriter
from rewriter._torch import OpOverload, pytree
from rewriter._torch.dispatch import has_function_override, without_function_overrides
from rewriter._torch.tensors import outside_dynamo, size_hint
from rewriter.cache.disk import cached_file, digest
from rewriter.compiler.concrete import at_real_sizes
from rewriter.compiler.lower import Rank
from rewriter.compiler.trials import Timings, Trials, Verdict, kind_of
from rewriter.errors import summary
from rewriter.ir.effects import calls_in, is_foreign
from rewriter.ir.kernel import Kernel, TimedKernel, call_with
from rewriter.ir.nodes import value
from rewriter.ir.refusal import Refusal, Unsound
from rewriter.ir.unit import Unit
from rewriter.ops.numerics import autocast_dtype
from rewriter.ops.op import Op
from rewriter.plan.graph import PLAIN, Plan, Site
from rewriter.timing.race import device_of, hardware

_MARGIN = 1.03  # a smaller lead is noise
Lower = Callable[[Sequence[Kernel], Unit, Rank], None]


class _NotToBeKept(Exception):
    """A kernel was wrong or failed. Whoever mends it must not have to clear the cache."""


@dataclass
class Tuner:
    """Without timings, kernels come in the order in which they are offered, and no challenger is used."""

    timings: Timings = field(default_factory=dict)
    why_untimed: str = "it has not been timed at this site"
    has_failed: bool = False

    def rank(self, site: Site, operands: Sequence[Any], kernels: Sequence[Kernel]) -> list[Kernel]:
        kind = kind_of(site.op, operands)
        verdict = self.timings.get(kind, {}) if kind else {}
        site.seconds = {name: time for name, time in verdict.items() if not isinstance(time, str)}
        untimed = self.why_untimed if kind else _why_too_small(operands)
        incumbent = next((k.name for k in kernels if k.name in site.seconds and not isinstance(k, TimedKernel)), PLAIN)
        in_play = [name for name in (*(kernel.name for kernel in kernels), PLAIN) if name in site.seconds]
        winner = min(in_play, key=lambda name: site.seconds[name] / (_MARGIN if name == incumbent else 1), default="")
        return [_judged(kernel, verdict, winner, untimed) for kernel in kernels]


def _why_too_small(operands: Sequence[Any]) -> str:
    is_known = all(size_hint(x.numel()) is not None for x in pytree.tree_leaves(operands) if isinstance(x, Tensor))
    return "the site is too small to time it" if is_known else "the site's size depends on the data"


def _judged(kernel: Kernel, verdict: Verdict, winner: str, untimed: str) -> Kernel:
    if (time := verdict.get(kernel.name)) is None or not kernel.run:
        reason = f"it is used only where it measures faster, and {untimed}"
        return _left_out(kernel, reason) if isinstance(kernel, TimedKernel) else kernel
    if isinstance(time, str):
        return _left_out(kernel, time, Unsound)
    rival, ratio = "the plain form" if winner == PLAIN else winner, time / (float(verdict[winner]) or 1)
    reason = f"it measured {ratio:.2f} times the time of {rival}" + ", which is no clear lead" * (ratio < 1)
    return kernel if kernel.name == winner else _left_out(kernel, reason)


def _left_out(kernel: Kernel, reason: str, kind: type[Refusal] = Refusal) -> Kernel:
    """The kernel's own reason for declining says more, if it has one."""

    def decline(**arguments: Any) -> None:
        call_with(kernel.worthwhile, arguments)
        raise kind(reason)

    return replace(kernel, worthwhile=decline)


@dataclass(frozen=True)
class Autotuner:
    """What it takes to time one graph's kernels, on this call or on a later one."""

    graph: Unit  # as it is before lowering
    captured: Unit
    kernels: Sequence[Kernel]
    chosen: Mapping[str, str]
    lower: Lower
    fuse: Callable[..., Callable[..., Any]] | None  # the backend, if it merges light operators
    fake_result: Callable[..., Any]
    fingerprint: object  # of the platform's libraries and of what the user has disabled

    def is_worth_timing(self) -> bool:
        nodes = filter(self._is_offered, self.graph.graph.nodes) if any(kernel.run for kernel in self.kernels) else ()
        return any(kind_of("", value(node.args)) for node in nodes)

    def _is_offered(self, node: Node) -> bool:
        return bool(Op.of(node)) or any(kernel.concerns(node) for kernel in self.kernels)

    def _for_trials(self, kernel: Kernel) -> Kernel:
        """The plain form stands in for the user's choice, which may be an approximation or hold a collective."""
        if self.chosen.get(kernel.op_name) != kernel.name or not kernel.run:
            return kernel
        return replace(kernel, run=kernel.op.plain if isinstance(kernel.op, Op) else kernel.op)

    def tune(self, inputs: Sequence[Any]) -> Tuner:
        """One process measures. Others on the machine, such as the ranks of a job, wait for it and read its times."""
        inputs = list(map(size_hint, inputs))
        if any(isinstance(x, Tensor) and x.is_meta for x in inputs):
            return Tuner(why_untimed="a model on the meta device cannot be timed")

        def measured() -> bytes:
            # A custom operator may keep state of its own, and its time decides nothing.
            skipped = {n.target for n in calls_in(self.graph.module) if is_foreign(n) and not self._is_offered(n)}
            graph, original = (at_real_sizes(x, inputs, self.fake_result, skipped) for x in (self.graph, self.captured))
            lower = partial(self.lower, list(map(self._for_trials, self.kernels)))
            timings = (trials := Trials(graph, original.module, inputs, lower, self.fuse)).run()
            if trials.has_found_a_fault:
                raise _NotToBeKept(timings)
            return json.dumps(timings).encode()

        overrides = without_function_overrides() if any(map(has_function_override, inputs)) else nullcontext()
        try:
            with outside_dynamo(), overrides, torch.no_grad():
                return Tuner(json.loads(cached_file("timings", self._key(inputs), measured).read_bytes()))
        except _NotToBeKept as fresh:
            return Tuner(fresh.args[0])
        except Exception as error:
            return Tuner(why_untimed=f"timing this graph failed: {summary(error)}", has_failed=True)

    def would_choose_otherwise(self, plan: Plan, lower: Lower, inputs: Sequence[Any]) -> bool:
        tuner = self.tune(inputs)
        try:
            with outside_dynamo():
                lower(self.kernels, unit := at_real_sizes(self.graph, inputs, self.fake_result), tuner.rank)
        except Exception:  # then it could not be timed either
            return False
        return bool(tuner.timings) and _choices(unit.plan) != _choices(plan)

    def _key(self, inputs: Sequence[Any]) -> str:
        """Unread inputs and names are left out: a rank's shard lies at an offset, which Dynamo makes an input."""

        def described(x: Any) -> Any:
            return (x.dtype, x.shape, x.layout == torch.strided and x.stride()) if isinstance(x, Tensor) else x

        graph = self.graph.graph
        read = [described(x) for node, x in zip(graph.find_nodes(op="placeholder"), inputs, strict=True) if node.users]
        places = {n: f"%{i}" for i, n in enumerate(n for n in graph.nodes if n.users or n.op != "placeholder")}
        calls = [
            (_name_of(node.target), map_arg((node.args, node.kwargs), places.__getitem__))
            for node in graph.nodes
            if node.op == "call_function"
        ]
        offered = [(kernel.name, kernel.op_name) for kernel in self.kernels if kernel.run]
        device = device_of(inputs)
        machine = rewriter.__version__, hardware(device), autocast_dtype(device), self.fingerprint, bool(self.fuse)
        return digest(machine, self.chosen, offered, calls, read)


def _name_of(target: Any) -> str:
    """It is the same in every process, which a function's `repr` is not."""
    return str(target) if isinstance(target, OpOverload) else getattr(target, "__name__", type(target).__name__)


def _choices(plan: Plan) -> list[tuple[str, str]]:
    return sorted((site.op, site.kernel) for site in plan.sites if site.kernel != PLAIN)
