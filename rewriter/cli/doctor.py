"""What each platform can do on this machine, and whether its kernels give right results here."""

import statistics
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from rich.console import RenderableType

import rewriter
from rewriter.engine.edit import trace
from rewriter.engine.kernel import Kernel
from rewriter.engine.lower import Offer, lowering
from rewriter.engine.nodes import arguments, dtype_name, value
from rewriter.engine.unit import Unit
from rewriter.errors import summary
from rewriter.measure.accuracy import error, is_within_policy
from rewriter.measure.timing import seconds_of
from rewriter.ops.op import Op
from rewriter.ops.samples import SIZES, Case, Draw
from rewriter.pipeline import run_passes
from rewriter.plan.graph import BROKEN, Plan
from rewriter.platforms.platform import Capability, Platform, Target
from rewriter.platforms.registry import find_platform, platforms
from rewriter.platforms.selection import offered
from rewriter.reports.table import grid, printable
from rewriter.torch_internals.tensors import adjust_fake_results, fake_mode

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ROUNDS = 3


@dataclass(frozen=True)
class Check:
    op: str
    kernel: str
    dtype: str
    case: str
    verdict: str  # "ok", "approximate", "declined", "FAILED", or "UNTESTED" for want of a sample
    detail: str = ""
    error: float | None = None
    plain_error: float | None = None
    speed_up: float | None = None
    gflops: float | None = None  # the op's cost over the kernel's time

    def row(self) -> list[str]:
        figures = zip(
            (self.error, self.plain_error, self.speed_up, self.gflops), (".1e", ".1e", ".2f", ".1f"), strict=True
        )
        cells = ["" if figure is None else format(figure, form) for figure, form in figures]
        return [
            self.op,
            self.kernel,
            self.dtype,
            self.case,
            *cells,
            ": ".join(filter(None, [self.verdict, self.detail])),
        ]


@dataclass(frozen=True)
class Diagnosis:
    versions: Mapping[str, str]
    platforms: Mapping[str, Sequence[Capability]]
    checks: Mapping[str, Sequence[Check]]  # by platform and the device that they ran on

    @property
    def ok(self) -> bool:
        return all(check.verdict not in ("FAILED", "UNTESTED") for checks in self.checks.values() for check in checks)

    def to_dict(self) -> dict[str, Any]:
        platforms = {name: [c._asdict() for c in capabilities] for name, capabilities in self.platforms.items()}
        return {"version": 1, "ok": self.ok, **asdict(self), "platforms": platforms}

    def parts(self) -> Iterator[RenderableType]:
        yield printable(", ".join(f"{name} {version}" for name, version in self.versions.items()))
        rows = [
            (name, capability.name, "yes" if capability.available else "no", capability.detail)
            for name, capabilities in self.platforms.items()
            for capability in capabilities
        ]
        yield from grid("Platforms", ["platform", "capability", "available", "version, or why not"], rows)
        columns = ["op", "kernel", "dtype", "case", "error", "plain form's", "speed-up", "GFLOP/s", "verdict"]
        for title, checks in self.checks.items():
            yield from grid(f"Kernels of {title}", columns, [check.row() for check in checks])
            yield printable(f"{title}: {dict(Counter(check.verdict for check in checks)) or 'no kernels of its own'}")


def examine(name: str | None, *, check: bool) -> Diagnosis:
    chosen = [find_platform(name)] if name else platforms()
    versions = {
        "rewriter": rewriter.__version__,
        "torch": str(torch.__version__),
        "Python": sys.version.split()[0],
    }
    devices = {platform: platform.device() for platform in chosen if check}
    checks = {f"{p.name} on {device}": list(_check_kernels(p, device)) for p, device in devices.items() if device}
    capabilities = {p.name: p.capabilities() or [Capability("device", bool(p.device()), p.device_type)] for p in chosen}
    return Diagnosis(versions, capabilities, checks)


def _check_kernels(platform: Platform, device: torch.device) -> Iterator[Check]:
    """Each kernel beside its op's plain form, against fp64 on the CPU."""
    kernels = [kernel.chosen() for kernel in offered(platform, Target())]
    untested = dict(enumerate(kernels))
    for dtype, size, op in product(_DTYPES if kernels else (), SIZES, Op.sampled):
        for case in (Case(op, sample) for sample in op.samples(Draw(size, dtype, device))):
            with torch.no_grad(), platform.while_tracing():
                unit = _unit(platform, case)
                concerned = {i: k for i, k in enumerate(kernels) if any(map(k.concerns, unit.graph.nodes))}
                checks = [_check(unit.copy(), kernel, kernels, case, dtype) for kernel in concerned.values()]
            untested = {i: kernel for i, kernel in untested.items() if i not in concerned}
            yield from checks
    for kernel in untested.values():
        yield Check(kernel.op_name, kernel.name, "", "", "UNTESTED", "its op has no sample calls; try `verify`")


def _unit(platform: Platform, case: Case) -> Unit:
    mode = fake_mode([])
    adjust_fake_results(mode, platform.fake_result)
    return Unit(trace(case, [mode.from_tensor(x, static_shapes=True) for x in case.tensors]), Plan(), {}, "")


def _check(unit: Unit, kernel: Kernel, kernels: Sequence[Kernel], case: Case, dtype: torch.dtype) -> Check:
    names = (kernel.op_name, kernel.name, dtype_name(dtype), case.label)
    tensors = case.tensors
    (node,) = unit.graph.find_nodes(op="call_function", target=case.op.target)
    flops = case.op.flops(**dict(zip(case.op.parameters, value(list(arguments(node).values())), strict=True)))
    for_inner_ops = [other for other in kernels if other.name == kernel.name and other.target != kernel.target]
    try:
        run_passes(unit, [lowering(Offer([kernel, *for_inner_ops]))])
        if reason := next(site for site in unit.plan.sites if site.op == kernel.op_name).declined.get(kernel.name):
            return Check(*names, "FAILED" if reason.startswith(BROKEN) else "declined", reason)
        exact = case(*(x.cpu().double() if x.is_floating_point() else x.cpu() for x in tensors))
        errors = error(unit.module(*tensors), exact), error(case(*tensors), exact)
        forms = [partial(form, *tensors) for form in (case, unit.module)]
        rounds = [[seconds_of(form, tensors[0].device) for form in forms] for _ in range(_ROUNDS)]
    except Exception as failure:
        return Check(*names, "FAILED", summary(failure))
    # The plain forms round once, and a model's own code at every step. One more rounding is no fault.
    allowed = max(errors[1], torch.finfo(dtype).eps / 2)
    verdict = "approximate" if kernel.approximation else "ok" if is_within_policy(errors[0], allowed) else "FAILED"
    speed_up, best = statistics.median(plain / ours for plain, ours in rounds), min(ours for _, ours in rounds)
    return Check(*names, verdict, kernel.approximation, *errors, speed_up, flops / best / 1e9 or None)
