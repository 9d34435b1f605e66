"""Times a graph's kernels by running the whole graph, each time with other kernels at its sites.

A kernel so meets its real operands, with caches as cold as they are in the model. Like sites pool their times. The
first run has plain forms only. Each later one tries what has not been tried, or else what has been timed least.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from rewriter._torch import pytree
from rewriter._torch.tensors import size_hint
from rewriter.compiler.concrete import alone
from rewriter.errors import RewriteError, summary
from rewriter.ir.aliasing import is_view, storages
from rewriter.ir.edit import KERNEL, ORIGIN, WITHIN
from rewriter.ir.effects import calls_in, effects_of, why_only_once
from rewriter.ir.kernel import Kernel, TimedKernel
from rewriter.ir.nodes import is_tensor
from rewriter.ir.offer import Rank
from rewriter.ir.prologue import split_prologue
from rewriter.ir.unit import Unit
from rewriter.numerics.liveness import require_live_devices
from rewriter.numerics.reference import Reference
from rewriter.numerics.snapshot import Outcome, Replay, private_inputs
from rewriter.numerics.tolerance import TOLERANCE
from rewriter.plan.graph import PLAIN, Group, Site
from rewriter.timing.race import Race, device_of, race
from rewriter.timing.stepping import Seconds, is_heavy, step_through

BUDGET_IN_CALLS, LEAST_BUDGET = 8, 0.5  # calls of the graph with its fastest kernels, and seconds
LEAST_ELEMENTS = 1 << 16  # in a site's operands; a smaller site takes microseconds, which is below the noise
_ENOUGH_RUNS = 5
_HOPELESS = 1.5  # times the best time; such a kernel is not run a third time
_WARM_UP_ON_A_CPU = 1.0  # seconds that a library may spend on a first call; a kernel that loses by more runs once
_WORTH_A_COMPILE = 0.02  # the share of the graph's time

Verdict = dict[str, float | str]  # by kernel: its seconds, or why it must not be used
Timings = Mapping[str, Verdict]  # by kind of site


def kind_of(op: str, operands: Sequence[Any]) -> str | None:
    """Sites of one kind get one kernel. None for a site that is too small to time."""

    def described(x: Any) -> Any:
        return (x.dtype, list(map(size_hint, x.shape))) if isinstance(x, Tensor) else size_hint(x)

    leaves = pytree.tree_leaves(list(operands))
    elements = sum(size_hint(x.numel()) or 0 for x in leaves if isinstance(x, Tensor))
    return f"{op}{list(map(described, leaves))}" if elements >= LEAST_ELEMENTS else None


@dataclass
class _Kind:
    """The race among the kernels for one kind of site. Each run of the graph is a round."""

    untried: list[str]
    warm_up: float
    times: Race = field(default_factory=Race)
    banned: dict[str, str] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)  # of timed kernels, which else would only say "not timed"

    def runs(self, name: str) -> int:
        return len(self.times[name])

    @property
    def contenders(self) -> list[str]:
        """Those that have run least come first."""
        best = self.times.best
        limit = _HOPELESS * min(best.values(), default=0)
        names = (name for name, time in best.items() if time <= limit + (self.warm_up if self.runs(name) < 2 else 0))
        return sorted(names, key=self.runs)


@dataclass
class _Variant:
    """The graph as it was lowered for one run."""

    module: GraphModule
    prepare: Callable[[Sequence[Any]], Sequence[Any]]
    sites: list[tuple[str, Site, list[Node]]]  # each with its kind and its nodes


class Trials:
    def __init__(
        self,
        graph: Unit,
        original: GraphModule,
        inputs: Sequence[Any],
        lower: Callable[[Unit, Rank], None],
        fuse: Callable[[GraphModule, list[Any]], Callable[..., Any]] | None,
    ) -> None:
        """`fuse` is the backend, if it merges light operators into loops of its own."""
        self._graph, self._original, self._lower, self._fuse = graph, original, lower, fuse
        self._effects, self._device = effects_of(original).including(effects_of(graph.module)), device_of(inputs)
        self._replay = Replay(private_inputs(inputs, self._effects.written), self._effects)
        self._kinds: dict[str, _Kind] = {}
        self._variants: dict[str, _Variant] = {}
        self._durations: list[float] = []
        self._paces: list[float] = []
        self._unrepeatable: set[str | None] = set()  # kernels that may hold a collective, and so are left untimed

    @property
    def has_found_a_fault(self) -> bool:
        return any(kind.banned for kind in self._kinds.values())

    def run(self) -> Timings:
        plain = self._variant({})
        if not any(self._kinds[kind].untried for kind, _, _ in plain.sites):
            return {}
        try:
            self._explore(plain)
            if self._durations:
                twice = 2 * len(self._durations)
                while self._needs_another_run(twice):
                    self._time(self._variant({key: kind.contenders[:1] for key, kind in self._kinds.items()}))
                self._compile_plain_forms(plain)
        finally:
            self._replay.rewind()
        return {key: {**kind.refusals, **kind.times.best, **kind.banned} for key, kind in self._kinds.items()}

    def _needs_another_run(self, twice: int) -> bool:
        """A first call may be slow for once, so each kernel has a second even past the budget."""
        runs = [kind.runs(kind.contenders[0]) for kind in self._kinds.values() if len(kind.contenders) > 1]
        fewest, done = min(runs, default=_ENOUGH_RUNS), len(self._durations)
        has_time = sum(self._durations) < max(LEAST_BUDGET, BUDGET_IN_CALLS * min(self._durations))
        return (fewest < 2 and done < twice) or (fewest < _ENOUGH_RUNS and has_time and done < 3 * twice)

    def _explore(self, plain: _Variant) -> None:
        """Each kernel runs once, whatever that takes. If a run goes wrong, its new kernels are tried one by one."""
        while True:
            variant = self._variant({key: kind.untried + kind.contenders[:1] for key, kind in self._kinds.items()})
            new = dict.fromkeys(
                (key, site.kernel) for key, site, _ in variant.sites if site.kernel in self._kinds[key].untried
            )
            if not new:
                return
            if not self._durations:  # a graph in which no kernel takes a site is never run
                self._plain = self._time(plain)
            if fault := self._fault_of(variant):
                for key, name in new:
                    if reason := fault if len(new) == 1 else self._fault_of(self._variant({key: [name]})):
                        self._kinds[key].banned[name] = reason
            for key, name in new:
                self._kinds[key].untried.remove(name)

    def _fault_of(self, variant: _Variant) -> str | None:
        """Its times count only if there is none."""
        try:
            outcome, seconds = self._run(variant)
        except torch.OutOfMemoryError:  # says nothing about a kernel
            raise
        except Exception as error:
            require_live_devices(self._replay.inputs, error)
            return f"it failed to run: {summary(error)}"
        if not TOLERANCE.agree(outcome.seen, self._plain.seen):
            # In 8 bits the plain forms have an error of their own, which a kernel may have too.
            judgement = self._reference.judge(outcome)
            if not judgement.is_right and not self._reference.accepts(outcome, baseline=self._plain):
                return f"with it the result is outside the accuracy policy, with {judgement}"
        self._record(variant, seconds)
        return None

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self._replay, self._original, self._effects.decides)

    def _variant(self, wishes: Mapping[str, Sequence[str]]) -> _Variant:
        """Each kind of site gets the first of its wishes that takes it, or else its plain form."""
        if (known := repr(wishes)) in self._variants:
            return self._variants[known]
        unit, ranked = self._graph.copy(), dict[Site, tuple[str, dict[str, Kernel]]]()

        def rank(site: Site, operands: Sequence[Any], kernels: Sequence[Kernel]) -> Sequence[Kernel]:
            by_name = {
                kernel.name: kernel
                for kernel in reversed(kernels)
                if kernel.run and kernel.name not in self._unrepeatable
            }
            if (key := kind_of(site.op, operands)) is None or not by_name:
                return []
            warm_up = _WARM_UP_ON_A_CPU if self._device.type == "cpu" else math.inf
            self._kinds.setdefault(key, _Kind(list(reversed(by_name)), warm_up))
            ranked[site] = key, by_name
            names = [*wishes.get(key, ()), PLAIN]
            return [by_name[name] for name in names[: names.index(PLAIN)] if name in by_name]

        self._lower(unit, rank)
        if names := {node.meta.get(KERNEL) for node in calls_in(unit.module) if why_only_once(node)}:
            if names <= self._unrepeatable:
                raise RewriteError("a plain form in it may not be safe to call again")
            self._unrepeatable |= names
            return self._variant(wishes)
        prologue = split_prologue(unit.module)  # like sites share it, so it counts for none
        for site, (key, offered) in ranked.items():
            site.kernel = site.kernel or PLAIN  # a group that stays apart
            refusals = {name: why for name, why in site.declined.items() if isinstance(offered.get(name), TimedKernel)}
            self._kinds[key].refusals |= refusals
        # The others have the user's kernel.
        open_sites = [(key, site) for site, (key, offered) in ranked.items() if site.kernel in (PLAIN, *offered)]
        sites = [(key, site, list(_nodes_of(site, unit.module))) for key, site in open_sites]
        prepare = partial(prologue.inputs) if prologue else list
        return self._variants.setdefault(known, _Variant(unit.module, prepare, sites))

    def _run(self, variant: _Variant) -> tuple[Outcome, Seconds]:
        seconds: Seconds = {}
        run = partial(step_through, variant.module, self._device, self._paces, seconds)
        outcome = self._replay.run(lambda *inputs: run(*variant.prepare(inputs)))
        self._durations.append(sum(seconds.values()))
        return outcome, seconds

    def _record(self, variant: _Variant, seconds: Seconds) -> None:
        """Of like sites, the quickest counts."""
        least: dict[tuple[str, str], float] = {}
        for key, site, nodes in variant.sites:
            time = sum(seconds.get(node, 0) for node in nodes)
            least[key, site.kernel] = min(time, least.get((key, site.kernel), time))
        for (key, name), time in least.items():
            self._kinds[key].times.setdefault(name, []).append(time)

    def _time(self, variant: _Variant) -> Outcome:
        outcome, seconds = self._run(variant)
        self._record(variant, seconds)
        return outcome

    def _compile_plain_forms(self, plain: _Variant) -> None:
        """A backend calls the same matmuls, but may run a plain form of light operators several times as fast."""
        counts = Counter(key for key, _, _ in plain.sites)
        for key, nodes in {key: nodes for key, _, nodes in plain.sites}.items() if self._fuse else ():
            best = self._kinds[key].times.best
            is_at_stake = counts[key] * min(best.values()) >= _WORTH_A_COMPILE * min(self._durations)
            if is_at_stake and min(best.values()) < best[PLAIN] and not any(is_heavy(node.target) for node in nodes):
                module, inputs = alone(nodes)
                compiled = partial(self._fuse(module, inputs), *inputs)  # type: ignore[misc]
                self._kinds[key].times[PLAIN] += race({PLAIN: compiled}, self._device, _ENOUGH_RUNS)[PLAIN]


def _nodes_of(site: Site, module: GraphModule) -> Iterator[Node]:
    """Those that do its work. For a group that stays apart, they are its members' and those between them."""
    names = set(site.nodes) if isinstance(site, Group) else set()
    for node in module.graph.nodes:
        within = node.meta.get(WITHIN) or ()
        is_a_member = names.issuperset(within[0].nodes[-1:] or [""]) if within else node.meta.get(ORIGIN) in names
        if site in within or is_a_member:
            yield node


def fusible_share(module: GraphModule, replay: Replay) -> float:
    """The share of a graph's time on a CPU that is in light operators which could join the loop of the one before."""

    def is_light(node: Node) -> bool:
        return node.op == "call_function" and is_tensor(node) and not is_heavy(node.target) and not is_view(node)

    def follows_a_light_one(node: Node) -> bool:
        sources = (x for x in node.all_input_nodes if x.op == "call_function" and storages(x))
        return any(is_light(x) or (is_view(x) and follows_a_light_one(x)) for x in sources)

    rounds: list[Seconds] = [{}, {}, {}]
    try:
        for seconds in rounds:
            replay.run(partial(step_through, module, torch.device("cpu"), [], seconds))
    finally:
        replay.rewind()
    best = {node: min(seconds[node] for seconds in rounds) for node in rounds[0]}
    return sum(time for node, time in best.items() if is_light(node) and follows_a_light_one(node)) / sum(best.values())
