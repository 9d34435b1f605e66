"""What each platform can do on this machine, and whether its kernels give right results here."""

import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any

import torch
from rich.console import RenderableType

from rewriter.engine.edit import trace
from rewriter.engine.kernel import Kernel
from rewriter.engine.log import BROKEN, GraphLog, Lowered
from rewriter.engine.lower import lowering
from rewriter.engine.manager import run_passes
from rewriter.engine.nodes import dtype_name
from rewriter.engine.unit import Unit
from rewriter.errors import summary
from rewriter.platforms.platform import Capability, Platform, Target
from rewriter.platforms.registry import find_platform, platforms
from rewriter.review.accuracy import error, is_within_policy
from rewriter.review.samples import Sample, samples
from rewriter.review.table import grid, printable
from rewriter.torch_internals import adjust_fake_results, fake_mode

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

    def row(self) -> list[str]:
        figures = (
            [f"{self.error:.1e}", f"{self.plain_error:.1e}", f"{self.speed_up:.2f}"] if self.speed_up else [""] * 3
        )
        return [
            self.op,
            self.kernel,
            self.dtype,
            self.case,
            *figures,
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
        columns = ["op", "kernel", "dtype", "case", "error", "plain form's", "speed-up", "verdict"]
        for title, checks in self.checks.items():
            yield from grid(f"Kernels of {title}", columns, [check.row() for check in checks])
            yield printable(f"{title}: {dict(Counter(check.verdict for check in checks)) or 'no kernels of its own'}")


def examine(name: str | None, *, check: bool) -> Diagnosis:
    chosen = [find_platform(name)] if name else platforms()
    versions = {
        "rewriter": metadata.version("rewriter"),
        "torch": str(torch.__version__),
        "Python": sys.version.split()[0],
    }
    devices = {platform: platform.device() for platform in chosen if check}
    checks = {f"{p.name} on {device}": list(_check_kernels(p, device)) for p, device in devices.items() if device}
    capabilities = {p.name: p.capabilities() or [Capability("device", bool(p.device()), p.device_type)] for p in chosen}
    return Diagnosis(versions, capabilities, checks)


def _check_kernels(platform: Platform, device: torch.device) -> Iterator[Check]:
    """Each kernel beside its op's plain form, against fp64 on the CPU."""
    kernels = [kernel.chosen() for kernel in platform.kernels(Target())]
    untested = dict(enumerate(kernels))
    for dtype in _DTYPES if kernels else ():
        for sample in samples(dtype, device):
            with torch.no_grad(), platform.while_tracing():
                nodes = _unit(platform, sample).graph.nodes
                concerned = {i: kernel for i, kernel in enumerate(kernels) if any(map(kernel.concerns, nodes))}
                checks = [_check(platform, kernel, sample, dtype) for kernel in concerned.values()]
            untested = {i: kernel for i, kernel in untested.items() if i not in concerned}
            yield from checks
    for kernel in untested.values():
        yield Check(kernel.op_name, kernel.name, "", "", "UNTESTED", "there is no sample call for it; try `verify`")


def _unit(platform: Platform, sample: Sample) -> Unit:
    mode = fake_mode([])
    adjust_fake_results(mode, platform.fake_result)
    return Unit(
        trace(sample.function, [mode.from_tensor(x, static_shapes=True) for x in sample.tensors]), GraphLog(), {}, ""
    )


def _check(platform: Platform, kernel: Kernel, sample: Sample, dtype: torch.dtype) -> Check:
    names = (kernel.op_name, kernel.name, dtype_name(dtype), sample.label)
    unit, tensors = _unit(platform, sample), sample.tensors
    try:
        run_passes(unit, [lowering([kernel])])
        if reason := next(e for e in unit.log.events if isinstance(e, Lowered)).declined.get(kernel.name):
            return Check(*names, "FAILED" if reason.startswith(BROKEN) else "declined", reason)
        exact = sample.function(*(x.cpu().double() if x.is_floating_point() else x.cpu() for x in tensors))
        errors = error(unit.module(*tensors), exact), error(sample.function(*tensors), exact)
        ratios = [_seconds(sample.function, tensors) / _seconds(unit.module, tensors) for _ in range(_ROUNDS)]
    except Exception as failure:
        return Check(*names, "FAILED", summary(failure))
    # The plain forms round once, and a model's own code at every step. One more rounding is no fault.
    allowed = max(errors[1], torch.finfo(dtype).eps / 2)
    verdict = "approximate" if kernel.approximation else "ok" if is_within_policy(errors[0], allowed) else "FAILED"
    return Check(*names, verdict, kernel.approximation, *errors, statistics.median(ratios))


def _seconds(function: Callable[..., Any], tensors: tuple[torch.Tensor, ...]) -> float:
    synchronize = torch.get_device_module(tensors[0].device).synchronize
    synchronize()
    start = time.perf_counter()
    function(*tensors)
    synchronize()
    return time.perf_counter() - start
