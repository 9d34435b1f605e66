"""The pass manager: which passes run on a graph, and in which order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from rewriter.compiler.fuse import fusing
from rewriter.compiler.lower import lowering
from rewriter.compiler.recognize import recognizing
from rewriter.ir.kernel import Kernel
from rewriter.ir.offer import Offer, Rank, as_offered
from rewriter.ir.passes import Pass, Stage
from rewriter.ir.rule import Fusion, Rule, name_of
from rewriter.ir.sdpa_choice import keeping_sdpa_choices
from rewriter.lossy.attention import attention_in_int8
from rewriter.lossy.rewrite import in_eight_bits
from rewriter.numerics.bisection import Culprit, Faults
from rewriter.ops.quantized import quantized_attention
from rewriter.options import Options
from rewriter.plan.fallback import Kind
from rewriter.plan.precision import INT8
from rewriter.platforms.platform import Platform


@dataclass(frozen=True)
class PassManager:
    """It leaves out what the user has disabled, and what a check has found to be at fault."""

    options: Options
    platform: Platform
    faults: Faults = field(default_factory=dict)

    def passes(self, rank: Rank = as_offered, kernels: Sequence[Kernel] | None = None) -> list[Pass]:
        """All of them, in order. In each stage the rules come first, and the user's passes last."""
        offer = self.offer(rank, kernels)
        rules = recognizing([rule for rule in self.rules if not isinstance(rule, Fusion)])
        every = [*rules, *self.lossy(offer), *self.lowering(offer), *self.graph_passes, keeping_sdpa_choices]
        return sorted(every, key=lambda step: step.stage)

    def lossy(self, offer: Offer, has_switches: bool = True) -> list[Pass]:
        """Without switches, the 8-bit ops themselves are left in the graph, for the autotuner to time."""
        if not (precision := self.options.precision) or (Kind.KERNEL, precision) in self.faults:
            return []
        passes = [in_eight_bits(precision, offer, has_switches, self.platform.device_type not in ("cpu", "meta"))]
        if precision == INT8 and any(kernel.op is quantized_attention for kernel in self.kernels):
            passes.append(attention_in_int8(offer, has_switches))
        return passes

    def lowering(self, offer: Offer) -> list[Pass]:
        """The two that put kernels in."""
        return [fusing([rule for rule in self.rules if isinstance(rule, Fusion)], offer), lowering(offer)]

    def offer(self, rank: Rank, kernels: Sequence[Kernel] | None = None) -> Offer:
        return Offer(self.kernels if kernels is None else kernels, self.options.chosen, rank)

    def without(self, culprits: Iterable[Culprit]) -> "PassManager":
        return replace(self, faults={**self.faults, **dict.fromkeys(culprits, "it is under suspicion")})

    @cached_property
    def rules(self) -> list[Rule]:
        return [rule for rule in self.options.enabled_rules if (Kind.RULE, name_of(rule)) not in self.faults]

    @cached_property
    def graph_passes(self) -> list[Pass]:
        """Those that are no rules and choose no kernels: the built-in ones, the platform's and the user's."""
        passes = self.options.enabled_passes(self.platform)
        return [step for step in passes if (Kind.PASS, step.name) not in self.faults]

    @cached_property
    def kernels(self) -> list[Kernel]:
        return self.options.kernels_for(self.platform, self.faults)

    @property
    def edits_kernels(self) -> bool:
        """Whether one of the user's passes sees the graph with its kernels in."""
        return any(step.is_own and step.stage == Stage.LOWER for step in self.graph_passes)
