"""`rewriter build`: makes a source's calls, saves their code, and makes them again from that file in a new process."""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from rewriter import api
from rewriter.cache import bundle
from rewriter.cli.sources import LoadedModel, is_script, load_model, split_name
from rewriter.cli.sources.errors import blaming, without_logs
from rewriter.cli.sources.python_file import forgetting_files
from rewriter.cli.sources.warm_up import WarmUp, warmed_up
from rewriter.errors import RewriteError, RewriteWarning
from rewriter.frontend.components import Components
from rewriter.options import AUTO, Options
from rewriter.plan.calls import Calls
from rewriter.plan.fallback import Kind
from rewriter.plan.graph import dotted
from rewriter.reports.files import drafting
from rewriter.reports.report import Report
from rewriter.runtime.session import Session
from rewriter.runtime.stand_in import SESSION

_SERVE = "import sys; sys.path[:] = sys.argv[2:]; from rewriter.cli.building import serve; serve(sys.argv[1])"
_LOSSY = ("precision", "max_error")


@dataclass(frozen=True)
class Job:
    source: str
    module: str | None = None
    script_args: Collection[str] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    debug: bool = False

    @property
    def flags(self) -> dict[str, Any]:
        """The options that were given, and that take the place of the script's own."""
        return {name: choice for name, choice in self.options.items() if choice != AUTO}


@dataclass(frozen=True)
class Built:
    report: Report
    origin: str
    remarks: list[str]
    faults: Collection[str] = ()  # why the file does not serve the calls, and was not written


class _Unproven(Exception):
    """The file does not serve the calls that it was built from. The arguments say why."""


@dataclass(frozen=True)
class _Ran:
    components: Components
    meant: Collection[str]
    origin: str
    files: Collection[Path]


def build(job: Job, output: Path, proves: bool, progress: Callable[[str], None]) -> Built:
    """If it raises or finds a fault, any file at `output` stays as it was."""
    path, environment = list(sys.path), dict(os.environ)  # as they are before the script changes them
    _spare([Path(split_name(job.source)[0])], output)
    if output.exists() and output.stat().st_size and not bundle.is_one(output):  # the script may read it
        raise RewriteError(
            f"{output} is not a file of rewriter's, so it is not overwritten; delete it, or name another"
        )
    try:
        with drafting(output) as draft:
            progress("Making the calls, and compiling")
            built, called = _save(job, draft, output)
            if proves:
                progress("Making the calls again, from the file, in a new process")
                _free_memory()
                built.remarks.append(_in_words(_prove(job, draft, called, path, environment)))
    except _Unproven as failure:
        return replace(built, faults=failure.args)
    return built


def _in_words(proven: Calls) -> str:
    rest = f", and {proven.as_written} as written" if proven.as_written else ""
    ran = f"{proven.optimized} calls of regions ran from the file{rest}"
    return f"A new process with empty caches made the calls again, and compiled nothing: {ran}."


def _save(job: Job, draft: Path, output: Path) -> tuple[Built, list[str]]:
    """Also returns the names of the components that were called."""
    with _run(job, partial(_optimize, job)) as ran:
        _spare(ran.files, output)
        if not all(SESSION in vars(module) for module in ran.components.values()):
            raise RewriteError("it calls `rewriter.restore`, which frees the code that was to be saved")
        calls = {name: api.report(module).calls for name, module in ran.components.items()}
        kept = {name: x for name, x in ran.components.items() if name in ran.meant or calls[name].optimized}
        api.save(_as_a_model(kept), draft)
        called = [name for name in kept if calls[name] != Calls()]
        remarks = [f"Left out {name}, in which nothing ran optimized." for name in calls if name not in kept]
        idle = [name for name, x in kept.items() if not vars(x)[SESSION].shared.cache.artifacts()]
        remarks += [f"The file has no code for {name}, which was not called or ran as written." for name in idle]
        built = Built(api.report(_as_a_model(kept)), ran.origin, remarks)
        for module in ran.components.values():
            api.restore(module)
    return built, called


def _optimize(job: Job, components: Components, meant: Collection[str], **own: Any) -> None:
    """A precision changes results, so a text encoder or a VAE gets it only if the user has chosen that."""
    for name, module in components.items():
        flags = {key: x for key, x in {**job.flags, **own}.items() if name in meant or key not in _LOSSY}
        if (earlier := vars(module).get(SESSION)) and not flags:
            continue
        options = replace(earlier.shared.options, **flags) if earlier else Options(**flags)
        api.require_regions(options, components.values())
        options.platform_for(module.parameters()).set_up(options.target)
        api.start(Session(module, options))


@contextmanager
def _run(job: Job, prepare: Callable[..., None]) -> Iterator[_Ran]:
    """Makes the source's calls, after `prepare`. Errors in the body name the source too."""
    file, args = split_name(job.source)[0], list(job.script_args)
    with ExitStack() as stack:
        stack.enter_context(forgetting_files())
        with blaming(file):
            has_script = is_script(job.source)
        found: WarmUp | LoadedModel | None = None
        if not has_script:
            found = load_model(job.source, module=job.module, script_args=args)
        stack.enter_context(blaming(file))
        found = found or stack.enter_context(warmed_up(Path(file).absolute(), job.module, args, prepare))
        if isinstance(found, WarmUp):
            yield _Ran(found.components, found.meant, found.origin, found.files)
            return
        components = {found.component: api.with_weights(found.model, "build")}
        with torch.no_grad(), nullcontext() if job.debug else without_logs():
            prepare(components, components, rules=found.rules, passes=found.passes)
            found.model(*found.args, **found.kwargs)
        yield _Ran(components, components, found.origin, found.files)


def _as_a_model(components: Components) -> Any:
    return components[""] if "" in components else SimpleNamespace(**components)


def _spare(files: Collection[Path], output: Path) -> None:
    if output.exists() and any(file.exists() and file.samefile(output) for file in files):
        raise RewriteError(f"{output}: writing it would overwrite one of the model's own files")


def _free_memory() -> None:
    """The new process puts the weights on the same device."""
    gc.collect()
    if device := torch.accelerator.current_accelerator(check_available=True):
        torch.get_device_module(device).empty_cache()


def _prove(job: Job, file: Path, called: list[str], path: list[str], environment: Mapping[str, str]) -> Calls:
    with tempfile.TemporaryDirectory() as folder:
        (letter := Path(folder, "letter")).write_bytes(pickle.dumps((job, file)))
        caches = {name: str(Path(folder, name)) for name in ("REWRITER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
        done = subprocess.run(
            [sys.executable, "-c", _SERVE, letter, *path],
            env={**environment, **caches},
            stdin=subprocess.DEVNULL,
            stdout=None if job.debug else subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        if not (answer := letter.with_name("answer")).exists():
            last = (done.stdout or b"").decode(errors="replace").strip().rpartition("\n")[2]
            raise _Unproven(f"the new process ended with the status {done.returncode}{last and f': {last}'}")
        reports: dict[str, Report] = pickle.loads(answer.read_bytes())
    faults = [f"{name or 'the model'} was not called" for name in called if name not in reports]
    for name, report in reports.items():
        missed = {x.cause: x for x in reversed(report.fallbacks) if x.kind in (Kind.RECOMPILES, Kind.LATE, Kind.STALE)}
        faults += [f"{dotted(name, x.module) or 'the model'}: {x.reason}" for x in missed.values()]
    if faults:
        raise _Unproven(*faults)
    return sum((report.calls for report in reports.values()), Calls())


def serve(letter: str) -> None:
    """The new process. It answers with the report of each component that was called."""
    job, file = pickle.loads(Path(letter).read_bytes())
    warnings.simplefilter("ignore", RewriteWarning)
    saved = bundle.read(file)

    def load(components: Components, meant: Collection[str], **own: Any) -> None:
        for name in components.keys() & saved.keys():
            flags = job.flags if SESSION in vars(components[name]) else {}
            api.load(components[name], file, components=name, **flags, **own, max_compiles=0, strict=False)

    with _run(job, load) as ran:
        reports = {name: api.report(module) for name, module in ran.components.items() if name in saved}
    answer = {name: report for name, report in reports.items() if report.calls != Calls()}
    Path(letter).with_name("answer").write_bytes(pickle.dumps(answer))
