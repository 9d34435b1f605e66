"""Chooses kernels by timing them on a graph's real call. The times are cached, so a later process only reads them."""

import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rewriter._torch import pytree
from rewriter._torch.dispatch import has_function_override, without_function_overrides
from rewriter._torch.tensors import outside_dynamo, size_hint
from rewriter.cache.disk import cached_file, digest
from rewriter.cache.key import Unstorable, text_of
from rewriter.compiler.concrete import at_real_sizes
from rewriter.compiler.manager import PassManager
from rewriter.compiler.trials import Timings, Trials, Verdict, fusible_share, kind_of
from rewriter.errors import summary
from rewriter.ir.effects import Effects, calls_in, is_foreign
from rewriter.ir.kernel import Kernel, TimedKernel, call_with, suits
from rewriter.ir.nodes import value
from rewriter.ir.offer import Rank
from rewriter.ir.passes import Stage, run_passes
from rewriter.ir.refusal import Refusal, Unsound
from rewriter.ir.unit import Unit
from rewriter.numerics.liveness import require_live_devices
from rewriter.numerics.snapshot import Replay, private_inputs
from rewriter.ops import quantized
from rewriter.ops.links import Loopback
from rewriter.ops.numerics import autocast_dtype
from rewriter.ops.op import Op
from rewriter.plan.graph import PLAIN, Plan, Site
from rewriter.platforms.backends import INDUCTOR
from rewriter.timing.hardware import hardware
from rewriter.timing.race import device_of, winner

_MARGIN = 1.03  # a smaller lead is noise
_LEAST_TO_FORESEE = 1 << 18  # elements, with the weights; in a smaller graph, the calls themselves take the time
_WORTH_A_COMPILE = 0.1  # the share of the time that could be saved; a backend reaches about half of that


class _NotToBeKept(Exception):
    """A kernel was wrong or failed. Whoever mends it must not have to clear the cache."""


@dataclass
class Ranking:
    """Without timings, kernels come in the order in which they are offered, and no TimedKernel is used."""

    timings: Timings = field(default_factory=dict)
    why_untimed: str = "it has not been timed at this site"
    has_failed: bool = False

    def rank(self, site: Site, operands: Sequence[Any], kernels: Sequence[Kernel]) -> list[Kernel]:
        kind = kind_of(site.op, operands)
        verdict = self.timings.get(kind, {}) if kind else {}
        site.seconds = {name: time for name, time in verdict.items() if not isinstance(time, str)}
        untimed = self.why_untimed if kind else _why_too_small(operands)
        incumbent = next((k.name for k in kernels if k.name in site.seconds and not isinstance(k, TimedKernel)), PLAIN)
        in_play = {name: site.seconds[name] for name in (*(x.name for x in kernels), PLAIN) if name in site.seconds}
        fastest = winner(in_play, incumbent, _MARGIN) if in_play else ""
        return [_judged(kernel, verdict, fastest, untimed) for kernel in kernels]


def _why_too_small(operands: Sequence[Any]) -> str:
    is_known = all(size_hint(x.numel()) is not None for x in pytree.tree_leaves(operands) if isinstance(x, Tensor))
    return "the site is too small to time it" if is_known else "the site's size depends on the data"


def _judged(kernel: Kernel, verdict: Verdict, fastest: str, untimed: str) -> Kernel:
    if (time := verdict.get(kernel.name)) is None or not kernel.run:
        reason = f"it is used only where it measures faster, and {untimed}"
        return _left_out(kernel, reason) if isinstance(kernel, TimedKernel) else kernel
    if isinstance(time, str):
        return _left_out(kernel, time, Unsound)
    rival, ratio = "the plain form" if fastest == PLAIN else fastest, time / (float(verdict[fastest]) or 1)
    reason = f"it measured {ratio:.2f} times the time of {rival}{', which is no clear lead' if ratio < 1 else ''}"
    return kernel if kernel.name == fastest else _left_out(kernel, reason)


def _left_out(kernel: Kernel, reason: str, kind: type[Refusal] = Refusal) -> Kernel:
    """The kernel's own reason for declining says more, if it has one."""

    def decline(**arguments: Any) -> None:
        call_with(kernel.worthwhile, arguments)
        raise kind(reason)

    return replace(kernel, worthwhile=decline)


@dataclass(frozen=True)
class Autotuner:
    """Times one graph's kernels, on its first call or on a later and larger one."""

    graph: Unit  # as it is before lowering
    captured: Unit
    manager: PassManager

    def is_worth_timing(self) -> bool:
        nodes = filter(self._is_offered, self.graph.graph.nodes) if any(x.run for x in self.manager.kernels) else ()
        return any(kind_of("", value(node.args)) for node in nodes)

    def _is_offered(self, node: Node) -> bool:
        return bool(Op.of(node)) or any(kernel.concerns(node) for kernel in self.manager.kernels)

    def tune(self, inputs: Sequence[Any]) -> Ranking:
        """Ranks that tune together all go by the first one's times."""
        with Loopback().in_use():
            own = self._tune(inputs)
        if not (team := self.manager.options.team):
            return own
        graph = digest([str(node.target) for node in calls_in(self.graph.module)])
        return (team.offer(f"the choice of kernels for {graph}", own) or [own])[0]

    def _tune(self, inputs: Sequence[Any]) -> Ranking:
        """One process measures. Others on the machine wait for it, and read its times."""
        inputs = list(map(size_hint, inputs))
        if any(isinstance(x, Tensor) and x.is_meta for x in inputs):
            return Ranking(why_untimed="a model on the meta device cannot be timed")
        overrides = without_function_overrides() if any(map(has_function_override, inputs)) else nullcontext()
        try:
            with outside_dynamo(), overrides, torch.no_grad():
                return Ranking(json.loads(self._cached_or_measured(inputs)))
        except _NotToBeKept as fresh:
            return Ranking(fresh.args[0])
        except Exception as error:
            require_live_devices(inputs, error.with_traceback(None))  # which frees that run's tensors
            return Ranking(why_untimed=f"timing this graph failed: {summary(error)}", has_failed=True)

    def _cached_or_measured(self, inputs: Sequence[Any]) -> bytes:
        try:
            key = self._key(inputs)
        except Unstorable:
            return self._measure(inputs)
        return cached_file("timings", key, partial(self._measure, inputs)).read_bytes()

    def _measure(self, inputs: Sequence[Any]) -> bytes:
        require_live_devices(inputs)  # or else its times would mean nothing, and be cached
        # A custom operator may keep state of its own, and its time decides nothing.
        skipped = {n.target for n in calls_in(self.graph.module) if is_foreign(n) and not self._is_offered(n)}
        fake_result = self.manager.platform.fake_result
        graph, original = (at_real_sizes(x, inputs, fake_result, skipped) for x in (self.graph, self.captured))
        # Any linear may have to run in high precision, so those kernels are always chosen too.
        trials = Trials(graph, original.module, inputs, self._lower, self._fusing_backend(inputs))
        timings, has_fault = trials.run(), trials.has_found_a_fault
        if self.manager.options.precision:
            trials = Trials(graph, original.module, inputs, partial(self._lower_in_eight_bits, Ranking(timings)), None)
            timings = {**timings, **trials.run()}
        if has_fault or trials.has_found_a_fault:
            raise _NotToBeKept(timings)
        return json.dumps(timings).encode()

    def _lower(self, unit: Unit, rank: Rank) -> None:
        offer = self.manager.offer(rank, list(map(self._for_trials, self.manager.kernels)))
        run_passes(unit, self.manager.lowering(offer), since=Stage.LOWER)

    def _lower_in_eight_bits(self, settled: Ranking, unit: Unit, rank: Rank) -> None:
        """The other ops get their winners. The plain forms only show the quality, so a lone kernel is not timed."""

        def among_rivals(site: Site, operands: Sequence[Any], kernels: Sequence[Kernel]) -> Sequence[Kernel]:
            if not any(kernel.op in quantized.ALL_OPS for kernel in kernels):
                return settled.rank(site, operands, kernels)
            suited = [kernel for kernel in kernels if suits(kernel, operands)]
            has_rivals = len(suited) > 1 or any(isinstance(kernel, TimedKernel) for kernel in suited)
            return rank(site, operands, suited) if has_rivals else suited

        offer = self.manager.offer(among_rivals, list(map(self._for_trials, self.manager.kernels)))
        passes = self.manager.lossy(offer, has_switches=False)
        run_passes(unit, [*passes, *self.manager.lowering(offer)], since=Stage.LOWER)

    def _for_trials(self, kernel: Kernel) -> Kernel:
        """The plain form stands in for the user's choice, which may be an approximation or hold a collective."""
        if self.manager.options.chosen.get(kernel.op_name) != kernel.name or not kernel.run:
            return kernel
        return replace(kernel, run=kernel.op.plain if isinstance(kernel.op, Op) else kernel.op)

    def _fusing_backend(self, inputs: Sequence[Any]) -> Callable[..., Callable[..., Any]] | None:
        """The backend, if it merges light operators. A preview may be for a device that the inputs are not on."""
        manager = self.manager
        if not manager.platform.owns(device_of(inputs)):
            return None
        backend = manager.options.backend_for(manager.platform, manager.faults)
        return INDUCTOR.compile if backend.name.startswith(INDUCTOR.name) else None

    def why_not_to_compile(self, inputs: Sequence[Any], effects: Effects) -> str | None:
        """A backend gains by merging light operators. On a CPU, where launches cost nothing, that can be foreseen."""
        inputs = list(map(size_hint, inputs))
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        is_on_a_cpu = all(x.is_cpu and not has_function_override(x) for x in tensors)
        if not is_on_a_cpu or sum(map(Tensor.numel, tensors)) < _LEAST_TO_FORESEE:
            return None
        if effects.unrepeatable or effects.may_hide_state:
            return None
        try:
            with outside_dynamo(), torch.no_grad():
                share = fusible_share(self.captured.module, Replay(private_inputs(inputs, effects.written), effects))
        except Exception:  # the real call will tell
            return None
        reason = (
            f"no kernel is faster, and a compiler could save {share:.0%} of its time at most, so it runs as written"
        )
        return reason if share < _WORTH_A_COMPILE else None

    def would_choose_otherwise(self, plan: Plan, inputs: Sequence[Any]) -> bool:
        ranking = self.tune(inputs)
        try:
            with outside_dynamo():
                unit = at_real_sizes(self.graph, inputs, self.manager.platform.fake_result)
                run_passes(unit, self.manager.passes(ranking.rank), since=Stage.LOWER)
        except Exception:  # then it could not be timed either
            return False
        return bool(ranking.timings) and _choices(unit.plan) != _choices(plan)

    def _key(self, inputs: Sequence[Any]) -> str:
        options, platform, device = self.manager.options, self.manager.platform, device_of(inputs)
        sizes = [(x.shape, x.layout == torch.strided and x.stride()) if isinstance(x, Tensor) else x for x in inputs]
        offered = [(kernel.name, kernel.op_name) for kernel in self.manager.kernels if kernel.run]
        machine = hardware(device), platform.fingerprint(options.target), bool(self._fusing_backend(inputs))
        return digest(
            text_of(self.graph.module), sizes, options.key(platform), machine, autocast_dtype(device), offered
        )


def _choices(plan: Plan) -> list[tuple[str, str]]:
    of_sites = [(site.op, site.kernel) for site in plan.sites if site.kernel != PLAIN]
    return sorted([*of_sites, *((linear.module, linear.kernel) for linear in plan.precision)])
