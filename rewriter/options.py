"""A user's choices, checked when they are made and resolved when a graph is compiled."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from importlib import import_module
from math import inf
from numbers import Real
from types import MappingProxyType
from typing import Any

import torch

from rewriter import ops
from rewriter.cache.requirements import Requirements, source_of, versions
from rewriter.errors import RewriteWarning, unknown
from rewriter.ir.kernel import Kernel, require_callable
from rewriter.ir.passes import Pass, Stage
from rewriter.ir.refusal import Refusal
from rewriter.ir.rule import Rule, name_of
from rewriter.numerics.bisection import Culprit, Faults
from rewriter.ops import quantized
from rewriter.ops.op import Op, target_of
from rewriter.parallel import splitting
from rewriter.parallel.team import Team, team_of
from rewriter.plan.fallback import Fallback, Kind
from rewriter.plan.graph import PLAIN, Plan
from rewriter.plan.precision import PRECISIONS
from rewriter.platforms.backends import EAGER, Backend, CompileFunction, find_backend
from rewriter.platforms.platform import Platform, Target
from rewriter.platforms.plugins import installed
from rewriter.platforms.registry import detect_platform, find_platform, platform_named, platforms
from rewriter.platforms.selection import added, ranked
from rewriter.stored.pickles import saved_as

AUTO = "auto"
_, HOST = _PLACES = ("device", "host")
_BUILT_IN = "rewriter.passes"
_LOWERING = ("fusions", "kernels", "sdpa_choices", "int8_attention", *PRECISIONS)  # passes that cannot be disabled
# Any option that is not named here is saved with the code, and is a part of every key.
_OF_ONE_PROCESS = ("strict", "check", "max_compiles", "ranks", "preview", "keep_graphs", "intercept")
_NOT_IN_A_GRAPH = ("platform", "regions", "max_error")
RegionName = str | type[torch.nn.Module]


def checked_max_error(most: object) -> float:
    if isinstance(most, bool) or not (isinstance(most, Real) and 0 < float(most) < inf):
        raise ValueError(f"max_error must be a number above 0, such as 0.03, not {most!r}")
    return float(most)


@dataclass(frozen=True)
class Options:
    platform: str = AUTO
    backend: str | CompileFunction = AUTO
    disable: Iterable[str] = ()
    kernels: Mapping[str, str | Kernel] = field(default_factory=dict)
    rules: Sequence[Rule] = ()
    chip: str | None = None
    strict: bool = False
    check: bool | None = None  # None leaves it to the environment
    max_compiles: int = 16
    regions: Sequence[RegionName] = (AUTO,)
    precision: str | None = None
    max_error: float | None = None
    originals: str = "device"
    passes: Sequence[Pass] = ()
    parallel: Any = False  # the user's choice of ranks, which becomes their Team
    ranks: int | None = None  # that a preview assumes
    preview: bool = False  # plan what would be done, and run the original code
    keep_graphs: bool = False  # keep a copy of each graph at each stage
    intercept: Callable[..., Any] | None = None  # runs each compiled graph: (region, graph, inputs)

    def __post_init__(self) -> None:
        disable = [self.disable] if isinstance(self.disable, str) else self.disable
        rules = [rule() if isinstance(rule, type) else rule for rule in self.rules]
        if isinstance(self.kernels, Kernel) or any(isinstance(key, Kernel | Op) for key in self.kernels or ()):
            raise TypeError('`kernels` goes by the names of ops, as in {"attention": kernel}')
        vars(self).update(disable=frozenset(disable), rules=rules, kernels=dict(self.kernels or {}))
        vars(self).update(regions=(self.regions,) if isinstance(self.regions, str | type) else tuple(self.regions))
        if not self.regions or not all(isinstance(name, str | type) for name in self.regions):
            raise TypeError('`regions` takes classes, their names, or paths such as "down_blocks.*.resnets.*"')
        if type(self.max_compiles) is not int or self.max_compiles < 0:
            raise ValueError(f"max_compiles must be a whole number, 0 or more, not {self.max_compiles!r}")
        possible = platforms() if self.platform == AUTO else [find_platform(self.platform)]
        if self.backend != AUTO:
            self._chosen_backend()
        if self.chip is not None:
            chips = {chip.lower(): chip for platform in possible for chip in platform.chips}
            if str(self.chip).lower() not in chips:
                raise unknown("chip", self.chip, chips.values() or ["(none on this platform)"])
            vars(self).update(chip=chips[str(self.chip).lower()])
        self._check_ranks()
        self._check_precision()
        self._check_rules()
        self._check_passes(possible)
        self._check_kernels(possible)
        self._check_disabled()

    def __reduce__(self) -> tuple[Any, ...]:
        return saved_as("options", vars(self))

    def _check_ranks(self) -> None:
        if self.ranks is not None and (type(self.ranks) is not int or self.ranks < 1):
            raise ValueError(f"ranks must be a whole number, 1 or more, not {self.ranks!r}")
        if self.ranks is not None and not self.preview:
            raise ValueError("`ranks` is for previews; to run on several ranks, pass parallel=True under torchrun")
        vars(self).update(parallel=team_of(self.parallel) or False)
        if self.parallel and self.intercept:
            raise ValueError("this looks at one process, so leave `parallel` out")
        if self.rank_count > 1 and self.backend_replays:
            raise ValueError(f"the backend {self.backend} replays a recording, and so cannot wait for other ranks")

    @property
    def team(self) -> Team | None:
        return None if self.preview else self.parallel or None

    @property
    def rank_count(self) -> int:
        return self.ranks or (self.parallel.size if self.parallel else 1)

    def _check_precision(self) -> None:
        if self.precision not in (None, *PRECISIONS):
            raise unknown("precision", self.precision, PRECISIONS)
        if self.originals not in _PLACES:
            raise unknown("place for the originals", self.originals, _PLACES)
        if self.max_error is not None:
            vars(self).update(max_error=checked_max_error(self.max_error))
        if self.precision is None and (self.max_error or self.originals == HOST):
            raise ValueError('max_error and originals go with a precision, as in precision="int8"')
        if self.precision and self.backend_replays:
            raise ValueError(f"the backend {self.backend} replays a recording, and so cannot follow a precision")

    @property
    def backend_replays(self) -> bool:
        return self.backend != AUTO and self._chosen_backend().replays

    def _check_rules(self) -> None:
        if not all(isinstance(rule, Rule) for rule in self.rules):
            raise TypeError("`rules` takes subclasses of rewriter.extend.Rule, or their instances")
        known = [name for platform in platforms() for name in (platform.name, *platform.aliases)]
        for rule in self.rules:
            if not isinstance(rule.kernels, Mapping) or any(isinstance(x, Kernel) for x in rule.kernels.values()):
                raise TypeError(f'{type(rule).__name__}.kernels goes by platform, as in {{"cpu": [kernel]}}')
            for mistake in _idle_kernels(rule, known):
                warnings.warn(f"rewriter: in the rule {type(rule).__name__}, {mistake}", RewriteWarning, 5)

    def _check_passes(self, possible: Sequence[Platform]) -> None:
        passes = list(self.passes) if isinstance(self.passes, Iterable) else [self.passes]
        if not all(isinstance(x, Pass) and isinstance(x.stage, Stage) and callable(x.run) for x in passes):
            raise TypeError('`passes` takes rewriter.extend.Pass, as in [Pass("mine", Stage.NORMALIZE, function)]')
        taken = [*self._names(possible), *_LOWERING] if passes else []
        for step in passes:
            if not isinstance(step.name, str) or step.name in taken:
                raise ValueError(f"a pass needs a name of its own, and {step.name!r} is taken or is no string")
            taken.append(step.name)
        vars(self).update(passes=[replace(step, is_own=True) for step in passes])

    def _check_kernels(self, possible: Sequence[Platform]) -> None:
        for op, kernel in self.kernels.items():
            if isinstance(kernel, Kernel):
                if isinstance(kernel.op, str):
                    raise TypeError(f"a kernel takes the op itself, not its name: Kernel(name, ops.{op}, function)")
                target_of(kernel.op)
                require_callable(kernel)
                if kernel.op_name != op:
                    raise ValueError(f"the kernel {kernel.name} is for {kernel.op_name}, but was given for {op!r}")
                if kernel.name == PLAIN:
                    raise ValueError(f"{PLAIN!r} stands for the op's own function; give the kernel another name")
            elif not isinstance(kernel, str):
                raise TypeError(f"kernels[{op!r}] must be a kernel's name, or Kernel(name, ops.{op}, function)")
        kernels = self._kernels_on_paper(possible)
        for op, name in self.chosen.items():
            if op not in (known := dict.fromkeys([*self._ops, *(kernel.op_name for kernel in kernels)])):
                raise unknown("op", op, known)
            if name not in (known := dict.fromkeys([PLAIN, *(k.name for k in kernels if k.op_name == op)])):
                raise unknown(f"kernel for {op}", name, known)

    def _check_disabled(self) -> None:
        names = [*self._names(platforms()), *(step.name for step in self.passes)] if self.disable else []
        for name in sorted(set(self.disable) - set(names)):
            raise unknown("op, kernel, rule or pass", name, dict.fromkeys(names))

    def _names(self, possible: Sequence[Platform]) -> list[str]:
        """Of the ops, kernels and rules, and of all passes but the user's."""
        passes = [*import_module(_BUILT_IN).PASSES, *(step for platform in possible for step in platform.passes())]
        return [
            *(rule.op.name for rule in self.all_rules),
            *(kernel.name for kernel in self._kernels_on_paper(possible)),
            *(type(rule).__name__ for rule in self.all_rules),
            *(step.name for step in passes),
            splitting.NAME,
        ]

    def _kernels_on_paper(self, possible: Sequence[Platform]) -> list[Kernel]:
        targets = [(p, Target(chip, self.target.backend, True)) for p in possible for chip in p.chips or (None,)]
        return [kernel for platform, target in targets for kernel in self._offered(platform, target)]

    def _offered(self, platform: Platform, target: Target) -> list[Kernel]:
        return [*self.added_kernels(platform), *platform.kernels(target)]

    def added_kernels(self, platform: Platform) -> list[Kernel]:
        given = [kernel for kernel in self.kernels.values() if isinstance(kernel, Kernel)]
        return [*given, *added(platform, self.all_rules)]

    @property
    def _ops(self) -> dict[str, Op]:
        return {op.name: op for op in (ops.linear, *quantized.ALL_OPS, *(rule.op for rule in reversed(self.all_rules)))}

    @property
    def target(self) -> Target:
        return Target(self.chip, self.backend if isinstance(self.backend, str) else "custom", self.preview)

    @property
    def lasting(self) -> dict[str, Any]:
        """The options that a saved file holds."""
        lasting = {x.name: getattr(self, x.name) for x in fields(self) if x.name not in _OF_ONE_PROCESS}
        return lasting | {"parallel": bool(self.parallel)}

    def key(self, platform: Platform) -> Requirements:
        """All that compiled code and its timings depend on, besides their graph."""
        described = {
            **self.lasting,
            "backend": self.target.backend,
            "parallel": self.rank_count > 1 and f"{self.rank_count} ranks",
            "disable": sorted(self.disable),
            "kernels": dict(sorted(self.chosen.items())),
            "rules": list(map(name_of, self.rules)),
            "passes": [f"{step.name} in {step.stage.name}" for step in self.passes],
        }
        is_named = isinstance(self.backend, str) and self.backend != AUTO
        return {
            **versions(),
            "the platform": f"{platform.name}{source_of(type(platform))}",
            **platform.requirements(self.target),
            **{f"the option {name}": str(described[name]) for name in described if name not in _NOT_IN_A_GRAPH},
            "the backend's code": source_of(self._chosen_backend().compile) if is_named else "",
        }

    def fingerprint(self, platform_name: str) -> object:
        return platform_named(platform_name).fingerprint(self.target)

    @property
    def is_for_real(self) -> bool:
        """Whether graphs are made to be used, and not to be looked at."""
        return not (self.preview or self.keep_graphs or self.intercept)

    @property
    def why_not_storable(self) -> str:
        if callable(self.backend):
            return "the backend is a function of yours, and what it returns is not known"
        return "" if self.is_for_real else "the graphs are only looked at"

    @property
    def may_give_way(self) -> bool:
        """Whether the original may run where it is the faster. What the user has chosen always runs."""
        return self.backend == AUTO and not (self.kernels or self.passes or self.precision or self.parallel)

    @property
    def caches(self) -> bool:
        return self.is_for_real and os.environ.get("REWRITER_CACHE_GRAPHS") != "0"

    @property
    def checks(self) -> bool:
        return os.environ.get("REWRITER_CHECK") != "0" if self.check is None else self.check

    @property
    def chosen(self) -> dict[str, str]:
        """The name of the kernel that the user chose, by op."""
        return {op: kernel if isinstance(kernel, str) else kernel.name for op, kernel in self.kernels.items()}

    @property
    def all_rules(self) -> list[Rule]:
        """A user's rules come first, so that they can claim what a built-in rule would."""
        built_in = import_module(_BUILT_IN)
        return [*self.rules, *installed("rewriter.rules", Rule), *built_in.RULES, *built_in.FUSIONS]

    @property
    def enabled_rules(self) -> list[Rule]:
        return [rule for rule in self.all_rules if {rule.op.name, type(rule).__name__}.isdisjoint(self.disable)]

    def platform_for(self, tensors: Iterable[torch.Tensor]) -> Platform:
        """Decided graph by graph, so that a model may move to another device after `optimize`."""
        return detect_platform(x.device for x in tensors) if self.platform == AUTO else find_platform(self.platform)

    def enabled_passes(self, platform: Platform) -> list[Pass]:
        split = [splitting.among(self.rank_count)] if self.rank_count > 1 else []
        passes = [*import_module(_BUILT_IN).PASSES, *platform.passes(), *split, *self.passes]
        return [step for step in passes if step.name not in self.disable]

    def kernels_for(self, platform: Platform, faults: Faults = MappingProxyType({})) -> list[Kernel]:
        """One that is at fault declines, and says what it did."""
        enabled = [kernel for kernel in self._offered(platform, self.target) if kernel.name not in self.disable]
        return [
            kernel.declining(Refusal(fault)) if (fault := faults.get(Culprit(Kind.KERNEL, kernel.name))) else kernel
            for kernel in ranked(enabled, self.chosen, self._ops, platform)
        ]

    def kernels_on(self, platform_name: str) -> list[Kernel]:
        return self.kernels_for(platform_named(platform_name))

    def backend_for(self, platform: Platform, faults: Faults) -> Backend:
        backend = platform.backend() if self.backend == AUTO else self._chosen_backend()
        if callable(self.backend):
            backend = replace(backend, compile=platform.for_shared_graphs(self.backend))
        return EAGER if (Kind.BACKEND, backend.name) in faults else backend

    def _chosen_backend(self) -> Backend:
        return find_backend(self.backend, [backend for p in platforms() for backend in p.named_backends()])

    def shortfalls(self, platform: Platform, inputs: Sequence[Any], plan: Plan) -> Iterator[Fallback]:
        """What the platform lacks, and what the user asked for and does not get."""
        yield from (Fallback(Kind.PLATFORM, reason) for reason in platform.shortfalls(self.target))
        if self.preview:
            return
        is_elsewhere = not any(platform.owns(x.device) for x in inputs if isinstance(x, torch.Tensor))
        if self.platform != AUTO and is_elsewhere and not platform.device():
            for lack in (x for x in platform.capabilities() if x.name == "device" and not x.available):
                yield Fallback(Kind.CHOICE, f"the platform {platform.name} was asked for, but {lack.detail}")
        for name in self.chosen.values():
            for reason in {
                site.declined[name] for site in plan.sites if name in site.unusable and name in site.declined
            }:
                yield Fallback(Kind.CHOICE, f"the kernel {name} was asked for, but {reason}")


def _idle_kernels(rule: Rule, known_platforms: Sequence[str]) -> Iterator[str]:
    """These are no errors, since a platform may be a plug-in that only other machines have."""
    for name, kernels in rule.kernels.items():
        if name not in known_platforms:
            yield f"its kernels for {name!r} are never used: {unknown('platform', name, known_platforms)}"
        for kernel in kernels:
            try:
                target_of(kernel.op)
            except TypeError as error:
                yield f"the kernel {kernel.name} is never used: {error}"
