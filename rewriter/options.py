"""A user's choices, checked when they are made and resolved when a graph is compiled."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module

import torch

from rewriter.backends import Backend, CompileFunction, find_backend
from rewriter.engine.kernel import Kernel
from rewriter.engine.manager import Pass
from rewriter.engine.rewrite import rule_passes
from rewriter.engine.rule import Rule
from rewriter.errors import unknown
from rewriter.platforms.platform import Platform
from rewriter.platforms.registry import detect_platform, find_platform, platforms

AUTO = "auto"
_BUILT_IN = "rewriter.passes"


def names(given: str | Iterable[str]) -> frozenset[str]:
    return frozenset([given] if isinstance(given, str) else given)


@dataclass(frozen=True)
class Options:
    platform: str = AUTO
    backend: str | CompileFunction = AUTO
    disable: frozenset[str] = frozenset()
    strict: bool = False
    preview: bool = False  # log what would be done, and run the original code

    def __post_init__(self) -> None:
        if self.platform != AUTO:
            find_platform(self.platform)
        if self.backend != AUTO:
            find_backend(self.backend)
        rules = [rule.op.name for rule in self._rules]
        kernels = [kernel.name for platform in platforms() for kernel in platform.kernels()]
        for name in sorted(self.disable - {*rules, *kernels}):
            raise unknown("rule or kernel", name, dict.fromkeys(rules + kernels))

    @property
    def _rules(self) -> list[Rule]:
        return import_module(_BUILT_IN).RULES

    @property
    def passes(self) -> list[Pass]:
        rules = [rule for rule in self._rules if rule.op.name not in self.disable]
        return [*rule_passes(rules), *import_module(_BUILT_IN).PASSES]

    def platform_for(self, tensors: Iterable[torch.Tensor]) -> Platform:
        """Decided graph by graph, so that a model may move to another device after `optimize`."""
        if self.platform != AUTO:
            return find_platform(self.platform)
        return detect_platform(x.device for x in tensors)

    def kernels_for(self, platform: Platform) -> Sequence[Kernel]:
        return [kernel for kernel in platform.kernels() if kernel.name not in self.disable]

    def backend_for(self, platform: Platform) -> Backend:
        return platform.backend() if self.backend == AUTO else find_backend(self.backend)
