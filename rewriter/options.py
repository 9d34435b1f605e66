"""A user's choices, checked when they are made and resolved when a graph is compiled."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from rewriter.backends import EAGER, Backend, CompileFunction, find_backend
from rewriter.engine.fuse import fusing
from rewriter.engine.kernel import PLAIN, Kernel
from rewriter.engine.log import GraphLog, Lowered, Rewritten
from rewriter.engine.lower import lowering
from rewriter.engine.manager import Pass, Stage
from rewriter.engine.refusal import Missing, Refusal
from rewriter.engine.rewrite import rule_passes
from rewriter.engine.rule import Fusion, Rule, name_of
from rewriter.engine.sdpa_choice import keeping_sdpa_choices
from rewriter.errors import unknown
from rewriter.platforms.platform import Platform, Target
from rewriter.platforms.registry import detect_platform, find_platform, platforms
from rewriter.plugins import installed

AUTO = "auto"
_BUILT_IN = "rewriter.passes"


class Culprit(NamedTuple):
    """Something that can be left out of a compile."""

    kind: str  # "pass", "rule", "kernel" or "backend"
    name: str


Faults = Mapping[Culprit, str]  # each with what it did


@dataclass(frozen=True)
class Options:
    platform: str = AUTO
    backend: str | CompileFunction = AUTO
    disable: Iterable[str] = ()
    kernels: Mapping[str, str] = field(default_factory=dict)
    rules: Sequence[Rule] = ()
    chip: str | None = None
    strict: bool = False
    check: bool | None = None  # None leaves it to the environment
    preview: bool = False  # log what would be done, and run the original code
    keep_graphs: bool = False  # keep a copy of each graph at each stage
    intercept: Callable[..., Any] | None = None  # called instead of a compiled graph: (region, graph, inputs)

    def __post_init__(self) -> None:
        disable = [self.disable] if isinstance(self.disable, str) else self.disable
        object.__setattr__(self, "disable", frozenset(disable))
        object.__setattr__(self, "rules", [rule() if isinstance(rule, type) else rule for rule in self.rules])
        if not all(isinstance(rule, Rule) for rule in self.rules):
            raise TypeError("`rules` takes subclasses of rewriter.extend.Rule, or their instances")
        possible = platforms() if self.platform == AUTO else [find_platform(self.platform)]
        if self.backend != AUTO:
            self._chosen_backend()
        chips = [chip for platform in possible for chip in platform.chips]
        if self.chip is not None:
            spellings = {chip.lower(): chip for chip in chips}
            if str(self.chip).lower() not in spellings:
                raise unknown("chip", self.chip, chips or ["(none on this platform)"])
            object.__setattr__(self, "chip", spellings[str(self.chip).lower()])
        self._check_names(possible)

    def _check_names(self, possible: Sequence[Platform]) -> None:
        ops = [rule.op.name for rule in self._all_rules]
        names = dict.fromkeys(ops + [kernel.name for kernel in self._kernels_on_paper(platforms())])
        for name in sorted(set(self.disable) - set(names)):
            raise unknown("rule or kernel", name, names)
        kernels = self._kernels_on_paper(possible)
        for op, name in self.kernels.items():
            if op not in (known := dict.fromkeys(ops + [kernel.op_name for kernel in kernels])):
                raise unknown("op", op, known)
            if name not in (known := dict.fromkeys([PLAIN, *(k.name for k in kernels if k.op_name == op)])):
                raise unknown(f"kernel for {op}", name, known)

    def _kernels_on_paper(self, possible: Sequence[Platform]) -> list[Kernel]:
        targets = [(p, Target(chip, self.target.backend, True)) for p in possible for chip in p.chips or (None,)]
        return [kernel for platform, target in targets for kernel in self._offered(platform, target)]

    def _offered(self, platform: Platform, target: Target) -> list[Kernel]:
        own = [kernel for rule in self._all_rules for kernel in rule.kernels.get(platform.name, ())]
        return [*own, *platform.kernels(target)]

    @property
    def target(self) -> Target:
        return Target(self.chip, self.backend if isinstance(self.backend, str) else "custom", self.preview)

    @property
    def _all_rules(self) -> list[Rule]:
        """A user's rules come first, so that they can claim what a built-in rule would."""
        return [*self.rules, *installed("rewriter.rules", Rule), *import_module(_BUILT_IN).RULES]

    @property
    def checks(self) -> bool:
        return os.environ.get("REWRITER_CHECK") != "0" if self.check is None else self.check

    def passes_for(self, platform: Platform, faults: Faults = MappingProxyType({})) -> list[Pass]:
        """Without those rules and passes that are at fault. Such a kernel declines, and says what it did."""
        wanted = [rule for rule in self._all_rules if rule.op.name not in self.disable]
        rules = [rule for rule in wanted if ("rule", name_of(rule)) not in faults]
        kernels = [
            kernel.declining(Refusal(fault)) if (fault := faults.get(Culprit("kernel", kernel.name))) else kernel
            for kernel in self.kernels_for(platform)
        ]

        def sound(passes: Iterable[Pass]) -> list[Pass]:
            return [step for step in passes if ("pass", step.name) not in faults]

        return [
            *rule_passes([rule for rule in rules if not isinstance(rule, Fusion)]),
            *sound(import_module(_BUILT_IN).PASSES),
            fusing([rule for rule in rules if isinstance(rule, Fusion)], kernels, self.kernels),
            lowering(kernels),
            *sound(platform.passes()),
            keeping_sdpa_choices,
        ]

    def suspects(self, platform: Platform, log: GraphLog) -> list[Culprit]:
        """What has had a hand in a graph, in the order in which it did. What could have had one comes last."""
        passes = [*import_module(_BUILT_IN).PASSES, *platform.passes()]
        early, middle, late = (
            [Culprit("pass", step.name) for step in passes if step.stage in stages]
            for stages in ([Stage.NORMALIZE], [Stage.RECOGNIZE, Stage.FUSE], [Stage.LOWER])
        )
        sites = [event for event in log.events if isinstance(event, Lowered)]
        rules = [Culprit("rule", site.rule) for site in log.of(Rewritten) if site.rule]
        kernels = [Culprit("kernel", site.kernel) for site in sites if site.kernel != PLAIN]
        other_rules = [Culprit("rule", name_of(rule)) for rule in self._all_rules if not isinstance(rule, Fusion)]
        other_kernels = [Culprit("kernel", kernel.name) for kernel in self.kernels_for(platform)]
        return list(dict.fromkeys([*early, *rules, *middle, *kernels, *late, *other_rules, *other_kernels]))

    def platform_for(self, tensors: Iterable[torch.Tensor]) -> Platform:
        """Decided graph by graph, so that a model may move to another device after `optimize`."""
        if self.platform != AUTO:
            return find_platform(self.platform)
        return detect_platform(x.device for x in tensors)

    def kernels_for(self, platform: Platform) -> Sequence[Kernel]:
        """A chosen kernel comes first. Where its contract rules it out, the platform's order decides."""
        offered = [k for k in self._offered(platform, self.target) if k.name not in self.disable]
        chosen = [k.chosen() for k in offered if self.kernels.get(k.op_name) == k.name]
        others = [k for k in offered if self.kernels.get(k.op_name) not in (k.name, PLAIN) and not k.approximation]
        return [*chosen, *self._missing(platform, chosen), *others]

    def _missing(self, platform: Platform, chosen: Sequence[Kernel]) -> Iterable[Kernel]:
        """A choice that this platform or chip lacks shows in the report as a kernel that declined."""
        reason = f"it is disabled, or this {platform.name} device does not have it"
        for op in {rule.op for rule in self._all_rules}:
            if (name := self.kernels.get(op.name, PLAIN)) != PLAIN and all(k.op is not op for k in chosen):
                yield Kernel(name, op, None).declining(Missing(reason))

    def backend_for(self, platform: Platform, faults: Faults = MappingProxyType({})) -> Backend:
        backend = platform.backend() if self.backend == AUTO else self._chosen_backend()
        return EAGER if ("backend", backend.name) in faults else backend

    def _chosen_backend(self) -> Backend:
        return find_backend(self.backend, [backend for p in platforms() for backend in p.named_backends()])
