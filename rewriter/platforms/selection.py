"""Which kernels a graph is offered, and in which order."""

from collections.abc import Mapping, Sequence

from rewriter.ir.kernel import Epilogue, Kernel
from rewriter.ir.refusal import Missing, Refusal
from rewriter.ir.rule import Rule
from rewriter.ops.op import Op
from rewriter.plan.graph import PLAIN
from rewriter.platforms.platform import Platform, Target
from rewriter.platforms.plugins import installed


def offered(platform: Platform, target: Target) -> list[Kernel]:
    return [*added(platform), *platform.kernels(target)]


def added(platform: Platform, rules: Sequence[Rule] = ()) -> list[Kernel]:
    """Those that come with a rule, and then those that packages have installed. They go before the platform's own."""
    names = platform.name, *platform.aliases
    of_rules = [kernel for rule in rules for name in names for kernel in rule.kernels.get(name, ())]
    return [*of_rules, *installed("rewriter.kernels", Kernel)]


def ranked(
    kernels: Sequence[Kernel], chosen: Mapping[str, str], ops: Mapping[str, Op], platform: Platform
) -> list[Kernel]:
    """A chosen kernel comes first. Where its contract rules it out, the order of the others decides."""
    first = [kernel.chosen() for kernel in kernels if chosen.get(kernel.op_name) == kernel.name]
    # A choice that this platform or chip lacks shows in the report as a kernel that declined.
    lacking = Missing(f"it is disabled, or this {platform.name} device does not have it")
    missing = [
        Kernel(name, ops[op], None).declining(lacking)
        for op, name in chosen.items()
        if name != PLAIN and op in ops and all(kernel.op_name != op for kernel in first)
    ]
    others = [k for k in kernels if chosen.get(k.op_name) not in (k.name, PLAIN) and not k.approximation]
    return [*first, *missing, *(_giving_way(kernel, chosen.get("linear")) for kernel in others)]


def _giving_way(kernel: Kernel, for_linears: str | None) -> Kernel:
    is_overruled = isinstance(kernel, Epilogue) and for_linears not in (None, kernel.name)
    return kernel.declining(Refusal("another kernel was chosen for linears")) if is_overruled else kernel
