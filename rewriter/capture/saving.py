"""Puts all that a model's calls have compiled into a file, and gives a file's contents to another model."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rewriter.capture import causes
from rewriter.capture.region import Region
from rewriter.capture.session import Session
from rewriter.capture.stock import FILE
from rewriter.errors import RewriteError
from rewriter.platforms.registry import platform_named
from rewriter.store import bundle
from rewriter.store.bundle import Contents, Saved, SavedRegion
from rewriter.store.fingerprint import Fingerprints, Unstorable
from rewriter.store.graph import name_of
from rewriter.store.requirements import first_difference
from rewriter.store.trace import StoredTrace, homes_of, is_about_code, is_about_the_model
from rewriter.torch_internals.frames import scope_of

OPTIONS = (
    "platform",
    "backend",
    "disable",
    "kernels",
    "rules",
    "chip",
    "regions",
    "precision",
    "max_error",
    "originals",
)  # those that decide what is compiled
_OF_THIS_PROCESS = ("late", "stale", "recompiles", "gradients", "traced", "graph break", "capture")


def save(sessions: Mapping[str, Session], path: Path) -> dict[str, str]:
    """`sessions` goes by component. Returns the regions with code that the file lacks, each with the reason."""
    saved, lacking = {}, dict[str, str]()
    for name, session in sessions.items():
        saved[name], reasons = _packed(session)
        lacking |= {".".join(filter(None, [name, region])): reason for region, reason in reasons.items()}
    if not any(model.needs for model in saved.values()):
        raise RewriteError(f"nothing can be saved: {next(iter(lacking.values()), 'the model has not been called yet')}")
    bundle.write(path, saved)
    return lacking


def _packed(session: Session) -> tuple[Saved, dict[str, str]]:
    compiler, stock = session.compiler, session.compiler.stock
    if reason := stock.why_not_storable:
        raise RewriteError(f"the compiled code cannot be saved: {reason}")
    traces = {x.name: x for loaded in stock.loaded.values() for x in loaded}
    entries = {entry.name: entry for tracer in compiler.tracers.values() for entry in tracer.entries}
    unstorable, lacking = dict[str, str](), dict[str, str]()
    for name, entry in entries.items():
        try:
            if entry.graph:
                traces[name] = entry.as_stored()
        except Unstorable as error:
            unstorable[name] = str(error)
    for region in (region for region in session.regions if not region.matchless):
        breaks = [x.reason for x in region.history.fallbacks if x.kind == "graph break"]
        if reasons := [*(unstorable[name] for name in region.history.traces if name in unstorable), *breaks]:
            lacking[region.path] = reasons[0]
    platforms = [platform_named(name) for name in sorted({x.graph.platform for x in traces.values() if x.graph})]
    regions = {region.path: _saved(region, traces) for region in session.regions}
    glue = {path: recording.search(compiler.options) for path, recording in session.callers.items()}
    libraries = {platform.name: platform.libraries() for platform in platforms}
    contents = Contents(regions, traces, libraries, glue, session.overseer.state() if session.overseer else None)
    needs = {platform.name: stock.needs(platform) for platform in platforms}
    return Saved(needs, pickle.dumps(dict(_picklable(vars(compiler.options)))), pickle.dumps(contents)), lacking


def _picklable(options: Mapping[str, Any]) -> Iterator[tuple[str, bytes]]:
    """`load` has to be given the others again."""
    for name in OPTIONS:
        with suppress(pickle.PicklingError, AttributeError, TypeError):
            yield name, pickle.dumps(options[name])


def _saved(region: Region, traces: Mapping[str, StoredTrace]) -> SavedRegion:
    history = region.history
    names = [name for name in history.traces if name in traces]
    runs = [name_of(plan) for run in history.runs if len(run) == 1 for plan in run]
    fallbacks = [x for x in history.fallbacks if x.kind not in _OF_THIS_PROCESS]
    return SavedRegion(type(region.module).__name__, names, runs, fallbacks, history.remark, region.matchless)


def load(session: Session, file: Saved) -> None:
    """Raises RewriteError with the cause, if the file was made for anything else."""
    stock, options = session.compiler.stock, session.compiler.options
    if reason := stock.why_not_storable:
        raise RewriteError(reason)
    for name, needs in file.needs.items():
        (platform := platform_named(name)).set_up(options.target)
        if difference := first_difference(needs, stock.needs(platform)):
            raise RewriteError(difference)
    contents, describe = file.contents(), Fingerprints()
    then = {f"the class of {path or 'the model'}": saved.kind for path, saved in contents.regions.items()}
    now = {f"the class of {x.path or 'the model'}": type(x.module).__name__ for x in session.regions}
    if difference := first_difference(then, now):
        raise RewriteError(difference)
    for region in session.regions:
        traces = [contents.traces[name] for name in contents.regions[region.path].traces]
        if cause := _misfit(region, traces, describe):
            raise RewriteError(f"in {region.path or 'the model'}, {cause}")
    for name, libraries in contents.libraries.items():
        platform_named(name).adopt(libraries)
    stock.is_from_a_file = True
    if session.overseer:
        session.overseer.take_up(contents.precision)
    for path, recording in session.callers.items():
        recording.has_begun, recording.found = True, contents.glue.get(path)
    for region in session.regions:
        _take_up(region, contents.regions[region.path], contents.traces)


def _misfit(region: Region, traces: list[StoredTrace], describe: Fingerprints) -> str | None:
    """All code must be the same. For the rest one trace is enough: others may be for an adapter that comes later."""
    scope, homes, found = scope_of(region.original, (), {}), homes_of(region.module), []
    for trace in traces:
        namespace = trace.namespace(homes)
        if difference := trace.difference(scope, namespace, describe, is_about_code):
            return causes.of_difference(difference)
        found.append(trace.difference(scope, namespace, describe, is_about_the_model))
    return causes.of_difference(found[0]) if found and found[0] and all(found) else None


def _take_up(region: Region, saved: SavedRegion, traces: Mapping[str, StoredTrace]) -> None:
    stock, history = region.compiler.stock, region.history
    own = [traces[name] for name in saved.traces]
    shelf = stock.loaded.setdefault(type(region.module), [])
    shelf += [trace for trace in own if not any(trace is known for known in shelf)]
    shelf.sort(key=lambda trace: trace.graph.size if trace.graph else 0)
    graphs = {trace.graph.name: stock.graph(trace.graph, FILE) for trace in own if trace.graph}
    region.drop_outdated_runs()
    history.runs = {(graphs[name].plan,): None for name in saved.runs if name in graphs}
    history.traces, history.fallbacks = dict.fromkeys(saved.traces), dict.fromkeys(saved.fallbacks)
    history.remark, region.matchless = saved.remark, saved.is_matchless
    region.needs_a_match &= saved.is_matchless or not history.runs
