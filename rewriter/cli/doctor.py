"""What each platform can do on this machine, and whether its kernels give right results here."""

import multiprocessing
import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from typing import Any, TypeVar

import torch
from rich.console import RenderableType

import rewriter
from rewriter._torch.tensors import adjust_fake_results, fake_mode
from rewriter.compiler.lower import lowering
from rewriter.errors import summary
from rewriter.ir.edit import trace
from rewriter.ir.kernel import Kernel
from rewriter.ir.nodes import arguments, dtype_name, value
from rewriter.ir.offer import Offer
from rewriter.ir.passes import run_passes
from rewriter.ir.unit import Unit
from rewriter.numerics.liveness import DeviceLost, require_live_devices
from rewriter.numerics.tolerance import TOLERANCE
from rewriter.ops.op import Op
from rewriter.ops.samples import SIZES, Case, Draw
from rewriter.plan.graph import BROKEN, PLAIN, Plan
from rewriter.platforms.platform import Capability, Platform, Target
from rewriter.platforms.registry import find_platform, platforms
from rewriter.platforms.selection import offered
from rewriter.reports.table import grid, paragraph
from rewriter.timing.race import race

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ROUNDS = 3
_PATIENCE = 600  # seconds for one kernel
_Result = TypeVar("_Result")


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
        yield paragraph(", ".join(f"{name} {version}" for name, version in self.versions.items()))
        rows = [
            (name, capability.name, "yes" if capability.available else "no", capability.detail)
            for name, capabilities in self.platforms.items()
            for capability in capabilities
        ]
        yield from grid("Platforms", ["platform", "capability", "available", "version, or why not"], rows)
        columns = ["op", "kernel", "dtype", "case", "error", "plain form's", "speed-up", "GFLOP/s", "verdict"]
        for title, checks in self.checks.items():
            yield from grid(f"Kernels of {title}", columns, [check.row() for check in checks])
            yield paragraph(f"{title}: {dict(Counter(check.verdict for check in checks)) or 'no kernels of its own'}")


def examine(name: str | None, *, check: bool) -> Diagnosis:
    chosen = [find_platform(name)] if name else platforms()
    versions = {
        "rewriter": rewriter.__version__,
        "torch": str(torch.__version__),
        "Python": sys.version.split()[0],
    }
    checks: dict[str, Sequence[Check]] = {}
    # A child cannot use a device that its parent has touched, so accelerators come first, and the probes last.
    for platform in sorted(chosen if check else (), key=lambda platform: platform.device_type == "cpu"):
        found = _apart(platform, partial(_survey, platform))
        if isinstance(found, str):
            checks[platform.name] = [Check("", "", "", "", "FAILED", f"looking for the device failed: {found}")]
        elif found:
            checks[found[0]] = [row for kernel in found[1].items() for row in _rows_of(platform, *kernel)]
    capabilities = {p.name: _capabilities(p, checks) for p in chosen}
    return Diagnosis(versions, capabilities, checks)


def _capabilities(platform: Platform, checks: Mapping[str, object]) -> Sequence[Capability]:
    if platform.name in checks:  # asking would end this process too
        return [Capability("device", False, "looking for it ended the process")]
    return platform.capabilities() or [Capability("device", bool(platform.device()), platform.device_type)]


def _apart(platform: Platform, work: Callable[[], _Result]) -> _Result | str:
    """On an accelerator, in a child process. If that crashes or hangs, the result says so."""
    is_in_use = getattr(getattr(torch, platform.device_type, None), "is_initialized", bool)()
    if platform.device_type in ("cpu", "mps") or is_in_use or sys.platform != "linux":
        return work()
    context = multiprocessing.get_context("fork")  # it keeps whatever has been registered in this process
    reader, writer = context.Pipe(duplex=False)

    def in_the_child() -> None:
        torch.set_num_threads(1)  # the parent's threads are not there
        writer.send(work())

    (child := context.Process(target=in_the_child)).start()
    writer.close()
    try:
        return reader.recv() if reader.poll(_PATIENCE) else f"it gave no answer in {_PATIENCE} s"
    except EOFError:
        child.join()
        status = child.exitcode or 0
        return f"it ended its process with {signal.Signals(-status).name if status < 0 else f'status {status}'}"
    finally:
        child.kill()
        child.join()


def _survey(platform: Platform) -> tuple[str, dict[str, str]] | None:
    """A title, and each kernel's name with an op of it. None if the machine has no such device."""
    if not (device := platform.device()):
        return None
    names = {kernel.name: kernel.op_name for kernel in offered(platform, Target())}
    return f"{platform.name} on {device}", names


def _rows_of(platform: Platform, name: str, op: str) -> list[Check]:
    def checked() -> list[Check] | str:
        try:
            return list(_check_kernels(platform, name))
        except DeviceLost as error:
            return summary(error)

    rows = _apart(platform, checked)
    return [Check(op, name, "", "", "FAILED", rows)] if isinstance(rows, str) else rows


def _check_kernels(platform: Platform, name: str) -> Iterator[Check]:
    """Those of one name, each beside its op's plain form, against fp64 on the CPU."""
    kernels = [kernel.chosen() for kernel in offered(platform, Target()) if kernel.name == name]
    device = platform.device()
    assert device
    for kernel in kernels:
        rows = []
        for dtype, size, op in product(_DTYPES, SIZES, [op for op in Op.sampled if op.target == kernel.target]):
            for case in (Case(op, sample) for sample in op.samples(Draw(size, dtype, device))):
                with torch.no_grad(), platform.while_tracing():
                    if any(map(kernel.concerns, (unit := _unit(platform, case)).graph.nodes)):
                        rows.append(_check(unit, kernel, kernels, case, dtype))
        yield from rows or [Check(kernel.op_name, name, "", "", "UNTESTED", "its op has no sample calls; try `verify`")]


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
        forms = {PLAIN: partial(case, *tensors), kernel.name: partial(unit.module, *tensors)}
        judgement = TOLERANCE.judge(forms[kernel.name](), forms[PLAIN](), case.exactly())
        plain, ours = race(forms, tensors[0].device, ROUNDS).best.values()
    except Exception as failure:
        require_live_devices(tensors, failure)
        return Check(*names, "FAILED", summary(failure))
    verdict = "approximate" if kernel.approximation else "ok" if judgement.is_right else "FAILED"
    errors = judgement.error, judgement.original_error
    return Check(*names, verdict, kernel.approximation, *errors, plain / ours, flops / ours / 1e9 or None)
