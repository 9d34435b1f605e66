"""Puts all that a model's calls have compiled into a file, and gives a file's contents to another model."""

import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from rewriter.cache import bundle
from rewriter.cache.bundle import Code, Saved, SavedRegion
from rewriter.cache.key import Unstorable
from rewriter.cache.requirements import first_difference, release
from rewriter.errors import RewriteError, unknown
from rewriter.frontend.components import ALL, Choice, chosen, components_of, module_of
from rewriter.frontend.glue import Recording
from rewriter.plan.fallback import Kind, Trait
from rewriter.plan.graph import Plan, dotted
from rewriter.platforms.registry import platform_named
from rewriter.runtime.region import Region, State
from rewriter.runtime.session import Session


def save(sessions: Mapping[str, Session], path: Path) -> dict[str, str]:
    """`sessions` goes by component. Returns the regions with code that the file lacks, each with the reason."""
    saved, lacking = {}, dict[str, str]()
    for name, session in sessions.items():
        saved[name], reasons = _packed(session)
        lacking |= {dotted(name, region): reason for region, reason in reasons.items()}
    if not any(model.needs for model in saved.values()):
        raise RewriteError(f"nothing can be saved: {next(iter(lacking.values()), 'the model has not been called yet')}")
    bundle.write(path, saved)
    return lacking


def _packed(session: Session) -> tuple[Saved, dict[str, str]]:
    options, cache = session.shared.options, session.shared.cache
    if reason := options.why_not_storable:
        raise RewriteError(f"the compiled code cannot be saved: {reason}")
    pickled, unstorable, names = dict[str, bytes](), dict[Plan, str](), set[str]()
    for artifact in cache.artifacts():
        try:
            pickled.setdefault(artifact.name, artifact.pickled())
            names.add(artifact.graph.plan.platform)
        except Unstorable as error:
            unstorable[artifact.graph.plan] = str(error)
    plans = ((x.path, plan) for x in session.regions if not x.matchless for run in x.history.runs for plan in run)
    lacking = {path: unstorable[plan] for path, plan in plans if plan in unstorable}
    platforms = list(map(platform_named, sorted(names)))
    code = Code(
        artifacts=list(pickled.values()),
        libraries={platform.name: platform.libraries() for platform in platforms},
        open_floats=dict(cache.open_floats),
        open_integers=dict(cache.open_integers),
        regions={region.path: _saved(region) for region in session.regions},
        glue={path: recording.search(options) for path, recording in session.callers.items()},
    )
    needs = {platform.name: options.key(platform) for platform in platforms}
    precision = session.controller.state() if session.controller else None
    pickled_options = pickle.dumps(dict(_picklable(options.lasting)))
    return Saved(
        release(), needs, pickled_options, precision, pickle.dumps(code), type(session.model).__name__
    ), lacking


def _picklable(options: Mapping[str, Any]) -> Iterator[tuple[str, bytes]]:
    """`load` has to be given the others again."""
    for name, choice in options.items():
        with suppress(pickle.PicklingError, AttributeError, TypeError):
            yield name, pickle.dumps(choice)


def _saved(region: Region) -> SavedRegion:
    history = region.history
    runs = [run for run in history.runs if not any(Trait.PASSING in x.kind.traits for y in run for x in y.fallbacks)]
    fallbacks = [x for x in history.fallbacks if Trait.PASSING not in x.kind.traits]
    searched = {run: recording.search(region.shared.options) for run, recording in history.recordings.items()}
    return SavedRegion(
        runs, fallbacks, history.remark, region.matchless, list(history.recent), history.calls_per_step, searched
    )


def paired(model: Any, file: Mapping[str, Saved], choice: Choice) -> list[tuple[str, nn.Module, Saved]]:
    """Components go by their names. Where the model or the file is a single one, with none, its class decides."""
    if isinstance(model, nn.Module):
        like = [name for name, saved in file.items() if saved.kind == type(model).__name__]
        name = choice if isinstance(choice, str) else _only(like or list(file)[:1], "the file")
        if name not in file:
            raise unknown("component in the file", name, file)
        return [("", model, file[name])]
    if "" in file:
        like = [name for name, module in components_of(model).items() if type(module).__name__ == file[""].kind]
        return [("", module_of(model, _only(like, "the pipeline") if like and choice is None else choice), file[""])]
    modules = chosen(model, list(file) if choice in (None, ALL) else choice)
    if len(file) == len(modules) == 1:  # the user may give one expert's file to the other
        file = dict(zip(modules, file.values(), strict=True))
    for name in modules.keys() - file.keys():
        raise unknown("component in the file", name, file)
    return [(name, module, file[name]) for name, module in modules.items()]


def _only(names: list[str], holder: str) -> str:
    if len(names) > 1:
        raise RewriteError(f"{holder} has {' and '.join(names)} of that class; name one in `components`")
    return names[0]


def load(session: Session, file: Saved) -> str | None:
    """Returns why the file's code is of no use, if another release wrote it. Any other misfit raises RewriteError."""
    options, cache = session.shared.options, session.shared.cache
    if reason := options.why_not_storable:
        raise RewriteError(reason)
    for name in file.needs:
        platform_named(name).set_up(options.target)
    if session.controller:
        session.controller.look_at_weights()  # so that a report shows the choice before the first call
    if file.release != release():
        return f"it was written by rewriter {file.release}, and this is {release()}"
    for name, needs in file.needs.items():
        if difference := first_difference(needs, options.key(platform_named(name))):
            raise RewriteError(difference)
    code = file.code()
    then, now = _regions(code.regions), _regions(region.path for region in session.regions)
    if difference := first_difference(then, now):
        raise RewriteError(difference)
    for name, libraries in code.libraries.items():
        platform_named(name).adopt(libraries)
    cache.file = {artifact.name: artifact for artifact in map(pickle.loads, code.artifacts)}
    cache.open_floats.update(code.open_floats)
    cache.open_integers.update(code.open_integers)
    for path, recording in session.callers.items():
        recording.found = code.glue.get(path)
    for region in session.regions:
        _take_up(region, code.regions[region.path])
    return None


def _regions(paths: Iterable[str]) -> dict[str, str]:
    return {f"the region {path or 'that is the model'}": "there" for path in paths}


def _take_up(region: Region, saved: SavedRegion) -> None:
    history = region.history
    region.drop_outdated_runs()
    history.runs, history.fallbacks = dict.fromkeys(saved.runs), dict.fromkeys(saved.fallbacks)
    history.remark, history.is_from_a_file = saved.remark, True
    history.recent.extend(saved.recent)
    history.calls_per_step = saved.calls_per_step
    for run, found in saved.searched.items():
        history.recordings.setdefault(run, Recording()).found = found
    region.was_saved_in_pieces = any(x.kind == Kind.BREAK for x in saved.fallbacks)
    if saved.is_matchless:
        region.state = State.MATCHLESS
