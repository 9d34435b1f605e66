"""Chooses kernels by timing them on a graph's real call. The times are cached, so a later process only reads them."""

import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

import rewriter
from rewriter.engine.kernel import Challenger, Kernel, call_with
from rewriter.engine.lower import Rank
from rewriter.engine.nodes import value
from rewriter.engine.refusal import Refusal
from rewriter.engine.unit import Unit
from rewriter.errors import summary
from rewriter.measure.rehearsal import at_real_sizes
from rewriter.measure.timing import device_of, hardware
from rewriter.measure.trials import Timings, Trials, Verdict, kind_of
from rewriter.ops.numerics import autocast_dtype
from rewriter.ops.op import Op
from rewriter.plan.cache import cached_file, digest
from rewriter.plan.graph import PLAIN, Plan, Site
from rewriter.torch_internals import OpOverload
from rewriter.torch_internals.dispatch import has_function_override, without_function_overrides
from rewriter.torch_internals.tensors import outside_dynamo, size_hint

_MARGIN = 1.03  # a smaller lead is noise


class _NotToBeKept(Exception):
    """A kernel was wrong or failed. Whoever mends it must not have to clear the cache."""


@dataclass
class Tuner:
    """Without timings, kernels come in the order in which they are offered, and no challenger is used."""

    timings: Timings = field(default_factory=dict)
    why_untimed: str = "it has not been timed at this site"

    def rank(self, site: Site, operands: Sequence[Any], kernels: Sequence[Kernel]) -> list[Kernel]:
        kind = kind_of(site.op, operands)
        verdict = self.timings.get(kind, {}) if kind else {}
        site.seconds = {name: time for name, time in verdict.items() if not isinstance(time, str)}
        untimed = self.why_untimed if kind else "the site is too small to time it"
        incumbent = next((k.name for k in kernels if k.name in site.seconds and not isinstance(k, Challenger)), PLAIN)
        in_play = [name for name in (*(kernel.name for kernel in kernels), PLAIN) if name in site.seconds]
        winner = min(in_play, key=lambda name: site.seconds[name] / (_MARGIN if name == incumbent else 1), default="")
        return [_judged(kernel, verdict, winner, untimed) for kernel in kernels]


def _judged(kernel: Kernel, verdict: Verdict, winner: str, untimed: str) -> Kernel:
    if (time := verdict.get(kernel.name)) is None or not kernel.run:
        reason = f"it is used only where it measures faster, and {untimed}"
        return _left_out(kernel, reason) if isinstance(kernel, Challenger) else kernel
    if isinstance(time, str):
        return _left_out(kernel, time)
    rival, ratio = "the plain form" if winner == PLAIN else winner, time / (float(verdict[winner]) or 1)
    reason = f"it measured {ratio:.2f} times the time of {rival}" + ", which is no clear lead" * (ratio < 1)
    return kernel if kernel.name == winner else _left_out(kernel, reason)


def _left_out(kernel: Kernel, reason: str) -> Kernel:
    """The kernel's own reason for declining says more, if it has one."""

    def decline(**arguments: Any) -> None:
        call_with(kernel.worthwhile, arguments)
        raise Refusal(reason)

    return replace(kernel, worthwhile=decline)


@dataclass(frozen=True)
class Bench:
    """What it takes to time one graph's kernels, on this call or on a later one."""

    graph: Unit  # as it is before lowering
    captured: Unit
    kernels: Sequence[Kernel]
    lower: Callable[[Unit, Rank], None]
    fuse: Callable[..., Callable[..., Any]] | None  # the backend, if it merges light operators
    fake_result: Callable[..., Any]
    fingerprint: object  # of the platform's libraries and of the user's choices

    def is_worth_timing(self) -> bool:
        def is_offered(node: Any) -> bool:
            return bool(Op.of(node)) or any(kernel.concerns(node) for kernel in self.kernels)

        nodes = filter(is_offered, self.graph.graph.nodes) if any(kernel.run for kernel in self.kernels) else ()
        return any(kind_of("", value(node.args)) for node in nodes)

    def tune(self, inputs: Sequence[Any]) -> Tuner:
        """One process measures. Others on the machine, such as the ranks of a job, wait for it and read its times."""
        inputs = list(map(size_hint, inputs))
        if any(isinstance(x, Tensor) and x.is_meta for x in inputs):
            return Tuner(why_untimed="a model on the meta device cannot be timed")

        def measured() -> bytes:
            graph, original = (at_real_sizes(unit, inputs, self.fake_result) for unit in (self.graph, self.captured))
            timings = Trials(graph, original.module, inputs, self.lower, self.fuse).run()
            if any(isinstance(time, str) for verdict in timings.values() for time in verdict.values()):
                raise _NotToBeKept(timings)
            return json.dumps(timings).encode()

        overrides = without_function_overrides() if any(map(has_function_override, inputs)) else nullcontext()
        try:
            with outside_dynamo(), overrides, torch.no_grad():
                return Tuner(json.loads(cached_file("timings", self._key(inputs), measured).read_bytes()))
        except _NotToBeKept as fresh:
            return Tuner(fresh.args[0])
        except Exception as error:
            return Tuner(why_untimed=f"timing this graph failed: {summary(error)}")

    def would_choose_otherwise(self, plan: Plan, inputs: Sequence[Any]) -> bool:
        tuner = self.tune(inputs)
        try:
            with outside_dynamo():
                self.lower(unit := at_real_sizes(self.graph, inputs, self.fake_result), tuner.rank)
        except Exception:  # then it could not be timed either
            return False
        return bool(tuner.timings) and _choices(unit.plan) != _choices(plan)

    def _key(self, inputs: Sequence[Any]) -> str:
        def described(x: Any) -> Any:
            return (x.dtype, x.shape, x.layout == torch.strided and x.stride()) if isinstance(x, Tensor) else x

        calls = [(str(n.target), n.args, n.kwargs) for n in self.graph.graph.nodes if isinstance(n.target, OpOverload)]
        offered = [(kernel.name, kernel.op_name) for kernel in self.kernels if kernel.run]
        device = device_of(inputs)
        machine = rewriter.__version__, hardware(device), autocast_dtype(device), self.fingerprint, bool(self.fuse)
        return digest(machine, offered, calls, list(map(described, inputs)))


def _choices(plan: Plan) -> list[tuple[str, str]]:
    return sorted((site.op, site.kernel) for site in plan.sites if site.kernel != PLAIN)
