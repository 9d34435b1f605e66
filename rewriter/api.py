"""The functions that users call."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from rewriter._torch import pytree
from rewriter.cache import bundle
from rewriter.compiler.manager import PassManager
from rewriter.errors import RewriteError, RewriteWarning, unknown
from rewriter.frontend.components import Choice, chosen, components_of, module_of
from rewriter.frontend.split import named_by
from rewriter.ir.kernel import Kernel
from rewriter.ir.passes import Pass
from rewriter.ir.rule import Rule
from rewriter.lossy.budget import Setting
from rewriter.numerics.dry_run import dry_run
from rewriter.numerics.tolerance import error, tensors_in
from rewriter.numerics.verify import Checker
from rewriter.numerics.widening import higher_precision
from rewriter.options import AUTO, Options, RegionName
from rewriter.parallel.calls import refuse_other_splits
from rewriter.plan.model import ModelPlan
from rewriter.platforms.backends import CompileFunction
from rewriter.reports.files import as_text, check_destination, check_export, drafting
from rewriter.reports.pipelines import merged
from rewriter.reports.profile import Profile
from rewriter.reports.report import Report, build_report
from rewriter.reports.table import fold
from rewriter.reports.verification import Verification
from rewriter.runtime import saving
from rewriter.runtime.profiler import Profiler
from rewriter.runtime.region import Region, running_as_written
from rewriter.runtime.session import Session, watching
from rewriter.runtime.stand_in import SESSION, stand_ins
from rewriter.runtime.survey import survey
from rewriter.runtime.variants import PEERS, Variants
from rewriter.timing.hardware import hardware, matmul_rate
from rewriter.timing.race import device_of, race

if TYPE_CHECKING:
    from torch.distributed import DeviceMesh, ProcessGroup

_Model = TypeVar("_Model")


def optimize(
    model: _Model,
    platform: str = AUTO,
    *,
    backend: str | CompileFunction = AUTO,
    disable: Iterable[str] = (),
    kernels: Mapping[str, str | Kernel] | None = None,
    rules: Sequence[Rule] = (),
    chip: str | None = None,
    strict: bool = False,
    check: bool | None = None,
    max_compiles: int = 16,
    components: Choice = None,
    regions: Sequence[RegionName] = (AUTO,),
    precision: str | None = None,
    max_error: float | None = None,
    originals: str = "device",
    passes: Sequence[Pass] = (),
    parallel: "bool | ProcessGroup | DeviceMesh" = False,
) -> _Model:
    """Rewrites a module, or a pipeline's denoisers, in place. Compiling happens at the first call.

    Args:
        platform: a platform's name, or "auto" for that of the device on which the model is called.
        backend: "auto" (the platform's), "eager" (run the rewritten graph as it is), the name of a
            platform's or torch.compile's backend, or a callable like one.
        disable: names of ops, fusions, kernels, rules and passes to leave out.
        kernels: the kernel to try first for an op: a name, as in `{"attention": "plain"}`, or your own Kernel.
        rules: your own rules, for this model alone.
        chip: the chip to choose kernels for, instead of the one that is detected.
        strict: raise RewriteError, instead of warning, when a region cannot be captured or compiled, or is wrong.
        check: compare each graph's first call with the original's. It is on unless $REWRITER_CHECK is 0.
        max_compiles: how many graphs like blocks may have. After that, a call that none fits runs as written.
        components: the names of a pipeline's components, or "all", instead of its denoisers.
        regions: the submodules to compile, by class, class name or path. "auto" among them stands for the usual ones.
        precision: "int8" or "fp8" runs the blocks' linears in 8 bits, which changes the results.
        max_error: with a precision, the most that the output may differ from the original's, as a relative L2 error.
        originals: "host" moves the weights that have 8-bit copies off the accelerator, until `restore`.
        passes: your own passes, each of which runs after the others of its stage.
        parallel: split each block's tokens among all ranks, or among those of a group. Each makes the same calls.
    """
    modules = chosen(model, components).values()
    lossless = platform, backend, disable, kernels or {}, rules, chip, strict, check, max_compiles, regions
    options = Options(*lossless, precision, max_error, originals, passes, parallel)
    require_regions(options, modules)
    for module in modules:
        options.platform_for(module.parameters()).set_up(options.target)
    for module in modules if options.parallel else ():
        refuse_other_splits(module)
    for module in modules:  # compiled pieces know their model by its Options object, so each gets its own
        start(Session(module, replace(options) if len(modules) > 1 else options))
    return model


def require_regions(options: Options, modules: Collection[nn.Module]) -> None:
    for name in options.regions:
        if name != AUTO and not any(named_by(name, module) for module in modules):
            kinds = {type(part).__name__ for module in modules for part in module.modules()}
            paths = {path for module in modules for path, _ in module.named_children()}
            raise unknown("region", getattr(name, "__name__", name), [*sorted(kinds), *sorted(paths)])


def start(session: Session) -> None:
    restore(session.model)
    vars(session.model)[SESSION] = session
    session.install()


def save(model: Any, path: str | PathLike[str]) -> None:
    """Writes all that the calls of an optimized model have compiled into one file, without the weights.

    A warning names each region whose code the file cannot hold. If saving fails, any file at `path` stays as it was.
    """
    sessions = {name: vars(x)[SESSION] for name, x in components_of(model).items() if SESSION in vars(x)}
    if not sessions:
        raise ValueError("this model is not optimized: call rewriter.optimize(model), and then the model")
    check_destination(path := Path(path))
    with drafting(path) as draft:
        for region, reason in list((lacking := saving.save(sessions, draft)).items())[:1]:
            message = f"the file lacks code of {', '.join(fold(lacking))}; in {region or 'the model'}, {reason}"
            if any(session.shared.options.strict for session in sessions.values()):
                raise RewriteError(message)
            warnings.warn(f"rewriter: {message}", RewriteWarning, stacklevel=2)


def load(model: _Model, path: str | PathLike[str], **options: Any) -> _Model:
    """Optimizes a model in place from a file of `save`'s, which needs no compiler. Load only files that you trust.

    It takes the options of `optimize`. Those that are not given are the model's, if it is optimized, or else the
    file's. If the file was made for other regions, options, libraries or hardware, it raises RewriteError with the
    cause. Of another release's file, only the options and the choice of precision are used, with a warning.
    """
    file, sessions, outdated = bundle.read(Path(path)), [], None
    for name, module, saved in saving.paired(model, file, options.pop("components", None)):
        earlier = vars(module).get(SESSION)
        settings = replace(earlier.shared.options, **options) if earlier else Options(**saved.options() | options)
        try:
            outdated = saving.load(session := Session(module, settings, saved.precision), saved) or outdated
        except RewriteError as error:
            raise RewriteError(f"{path} does not fit {name or 'this model'} as it is now: {error}") from None
        sessions.append(session)
    if outdated:
        message = f"rewriter: the code in {path} is compiled again, because {outdated}. Save it again"
        warnings.warn(message, RewriteWarning, stacklevel=2)
    for session in sessions:
        start(session)
    return model


def restore(model: _Model) -> _Model:
    """Undoes `optimize` and frees its graphs. Does nothing to a model that is not optimized."""
    for module in (part for component in components_of(model).values() for part in component.modules()):
        if session := vars(module).pop(SESSION, None):
            session.uninstall()
        for region in _lone_regions(module):
            region.uninstall()
            region.shared.close()
    return model


def report(model: Any) -> Report:
    """What the calls of an optimized model have rewritten so far, and what they have not."""
    modules = components_of(model)
    if not (reports := {name: build_report(plan) for name, x in modules.items() if (plan := _plan_of(x))}):
        raise ValueError("this model is not optimized: call rewriter.optimize(model), or use find_matches")
    return merged(reports, {name: type(module).__name__ for name, module in modules.items()})


def _plan_of(module: nn.Module) -> ModelPlan | None:
    while session := vars(module).get(SESSION):
        try:
            return session.plan()
        except RuntimeError as error:  # another thread may be adding an adapter, while this one polls
            if not str(error).endswith("during iteration"):
                raise
    return survey(module, lone[0].shared.options, lone, {}) if (lone := _lone_regions(module)) else None


def find_matches(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    platform: str = AUTO,
    **options: Any,
) -> Report:
    """What `optimize` would do with these options. Calls the model once, and leaves it and its inputs as they were.

    The model may be on the meta device, and the platform's packages need not be installed. `ranks=4` previews
    `parallel=True` on four ranks.
    """
    module = _module_for_a_call(model, options)
    return build_report(preview(module, args, kwargs, Options(platform, preview=True, **options)))


def list_passes(model: Any = None, platform: str = AUTO, **options: Any) -> tuple[str, list[Pass]]:
    """The platform's name, and the passes that would run on each graph, in order."""
    tensors = [] if model is None else list(_module_for_a_call(model, options).parameters())
    settings = Options(platform, preview=True, **options)
    manager = PassManager(settings, settings.platform_for(tensors))
    return manager.platform.name, manager.passes()


def export(
    model: Any,
    path: str | PathLike[str],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    platform: str = AUTO,
    stage: str = "fused",
    measure: bool = False,
    **options: Any,
) -> list[str]:
    """Exports the graphs as they are after `stage`. Returns remarks for the user, such as which sizes are fixed.

    The model stays as it was. If the export fails, so does any file at `path`.

    Args:
        measure: also run `verify`, and put its errors and each linear's precision into a page or a JSON file.
    """
    check_export(path := Path(path), stage)
    module = _module_for_a_call(model, options)
    settings, ending = Options(platform, preview=True, keep_graphs=True, **options), path.suffix.lower()
    with drafting(path) as draft:
        if ending == ".onnx":
            if settings.precision:
                raise ValueError("an ONNX file cannot hold a precision; quantize it with your runtime's own tools")
            if settings.rank_count > 1:
                raise ValueError("an ONNX file is for one device, so leave the ranks out")
            from rewriter.onnx.export import write_onnx

            return write_onnx(module, args, kwargs or {}, settings, stage, draft)
        plan, own = preview(module, args, kwargs, settings), _plan_of(module)
        alone = {**options, "ranks": None, "parallel": False}
        found = verify(module, args, kwargs, platform=platform, **alone) if measure else None
        if found and found.precision:
            plan = replace(plan, precision=list(found.precision))
        elif own and not settings.precision:  # the model is optimized, and its calls may have measured one
            plan = replace(plan, precision=own.precision, budget=own.budget)
        draft.write_text(as_text(ending, plan, stage, found.to_dict() if found else None), encoding="utf-8")
    return []


def verify(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    platform: str = AUTO,
    **options: Any,
) -> Verification:
    """Runs the model as `optimize` would with these options, and measures each error. The model stays as it was."""
    module = with_weights(_module_for_a_call(model, options), "verify")
    checker = Checker()
    settings = Options(platform, keep_graphs=True, intercept=checker.run_graph, **{**options, "check": False})
    settings.platform_for(module.parameters()).set_up(settings.target)

    def call() -> Any:
        """From the same inputs, buffers and random state each time."""
        with dry_run(module, args, kwargs) as (own_args, own_kwargs):
            return module(*own_args, **own_kwargs)

    with running_as_written():
        original = call()
        with higher_precision(original):
            exact = call()
    with watching(module, settings) as session:
        switches = session.shared.switches
        with switches.under(Setting(None)) if switches else nullcontext():  # the policy is for lossless rewrites
            call()
            checker.is_checking = False
            rewritten = call()
        in_eight_bits = error(tensors_in(call()), tensors_in(original)) if settings.precision else None
    errors = error(original, exact, original), error(rewritten, exact, original)
    return checker.verdict(*errors, build_report(session.plan()), in_eight_bits)


def profile(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    platform: str = AUTO,
    against: str | None = None,
    rounds: int = 5,
    **options: Any,
) -> Profile:
    """Times the model with and without what `optimize` would do, as a whole and op by op. It stays as it was.

    Args:
        against: "compile" adds torch.compile to the comparison.
        rounds: how often each variant is timed, after its warm-up.
    """
    module = with_weights(_module_for_a_call(model, options), "profile")
    _require_tuple(args)
    if against not in (None, *PEERS):
        raise unknown("peer", against, PEERS)
    if rounds < 1:
        raise ValueError(f"rounds must be 1 or more, not {rounds}")
    tensors = [x for x in pytree.tree_leaves((args, kwargs, list(module.parameters()))) if isinstance(x, torch.Tensor)]
    device = device_of(tensors)
    floats = [x for x in tensors if x.dtype in (torch.float16, torch.bfloat16, torch.float32)]
    profiler = Profiler(device, min(rounds, 3))
    settings = Options(platform, keep_graphs=True, intercept=profiler.run_graph, **options)
    settings.platform_for(tensors).set_up(settings.target)
    with closing(Variants(session := Session(module, settings), args, kwargs or {}, against)) as variants:
        race(variants.runs, device, 1 if device.type == "cpu" else 2, variants.around)  # compiles, and warms up
        peaks: dict[str, int] = {}
        times = race(variants.runs, device, rounds, partial(variants.noting_memory, device, peaks))
        profiler.is_recording = True
        with variants.around("optimized"):
            variants.runs["optimized"]()
    return Profile(
        hardware=hardware(device),
        times=dict(times),
        peak_bytes={name: peaks.get(name) for name in times},
        ops=profiler.op_times(times.medians["original"], times.medians["optimized"]),
        matmul_rate=matmul_rate(device, max(floats, key=torch.numel).dtype if floats else torch.float32),
        fallbacks=build_report(session.plan()).fallbacks,
    )


def preview(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any] | None, options: Options) -> ModelPlan:
    _require_tuple(args)
    with watching(module, options) as session, dry_run(module, args, kwargs) as (own_args, own_kwargs):
        module(*own_args, **own_kwargs)
    return session.plan()


def _require_tuple(args: Sequence[Any]) -> None:
    if isinstance(args, torch.Tensor | Mapping):
        raise TypeError(f"args must be a tuple of the model's arguments, not a {type(args).__name__}")


def _module_for_a_call(model: Any, options: dict[str, Any]) -> nn.Module:
    """Of a pipeline, the first denoiser or the first of `components`, which is taken out of the options."""
    module = module_of(model, options.pop("components", None))
    if "regions" in options:
        require_regions(Options(regions=options["regions"]), [module])
    return module


def with_weights(module: nn.Module, purpose: str) -> nn.Module:
    if any(x.is_meta for x in module.parameters()):
        raise RewriteError(f"{purpose} needs real weights, and this model is on the meta device")
    return module


def _lone_regions(module: nn.Module) -> list[Region]:
    return [region for region in stand_ins(module) if isinstance(region, Region) and region.is_lone]
