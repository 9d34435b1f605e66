"""The file that `save` writes: a zip archive with a manifest in JSON, and three parts for each model.

Every release can read the options and the choice of precision. The code is for the release that wrote it.
"""

import json
import pickle
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rewriter.cache.artifacts import OpenFloats
from rewriter.cache.requirements import Requirements, release
from rewriter.errors import RewriteError, summary
from rewriter.plan.fallback import Fallback
from rewriter.plan.graph import Plan
from rewriter.stored.bundles import precision_in

VERSION = 2
_FORMAT, _MANIFEST = "rewriter compiled model", "manifest.json"
_OPTIONS, _PRECISION, _CODE = "options.pickle", "precision.json", "code.pickle"


@dataclass
class SavedRegion:
    """What the report says of a region until it is called."""

    runs: Sequence[tuple[Plan, ...]]
    fallbacks: Sequence[Fallback]
    remark: str
    is_matchless: bool
    recent: Sequence[tuple[Plan, ...]]
    calls_per_step: int
    searched: Mapping[tuple[Plan, ...], Plan]  # the sites that each run's graph breaks cost


@dataclass
class Code:
    artifacts: Sequence[bytes] = field(repr=False)
    libraries: Mapping[str, Mapping[str, bytes]] = field(repr=False)  # by platform
    open_floats: Mapping[str, OpenFloats]
    open_integers: Mapping[tuple[str, str], set[str]]
    regions: Mapping[str, SavedRegion]
    glue: Mapping[str, Plan]  # the near misses between the blocks


@dataclass
class Saved:
    """One model. Nothing in it is unpickled until it is asked for."""

    release: str  # of rewriter
    needs: Mapping[str, Requirements]  # by platform
    pickled_options: bytes = field(repr=False)
    precision: Mapping[str, Any] | None  # the choice for each linear, with a version of its own
    pickled_code: bytes = field(repr=False)
    kind: str = ""  # the name of its class, which earlier releases left out

    def options(self) -> dict[str, Any]:
        """Without any that name what this process does not have, such as a rule of the user's."""
        found = {}
        for name, pickled in pickle.loads(self.pickled_options).items():
            try:
                found[name] = pickle.loads(pickled)
            except (ImportError, AttributeError):
                continue
        return found

    def code(self) -> Code:
        return pickle.loads(self.pickled_code)


def write(path: Path, components: Mapping[str, Saved]) -> None:
    needs = {name: saved.needs for name, saved in components.items()}
    manifest = {"format": _FORMAT, "version": VERSION, "release": release(), "needs": needs}
    manifest["classes"] = {name: saved.kind for name, saved in components.items()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest, indent=1))
        for index, saved in enumerate(components.values()):
            archive.writestr(f"{index}/{_OPTIONS}", saved.pickled_options)
            archive.writestr(f"{index}/{_PRECISION}", json.dumps(saved.precision))
            archive.writestr(f"{index}/{_CODE}", saved.pickled_code)


def read(path: Path) -> dict[str, Saved]:
    with _as_a_bundle(path), zipfile.ZipFile(path) as archive:
        manifest, found = json.loads(archive.read(_MANIFEST)), {}
        if manifest["format"] != _FORMAT:
            raise KeyError(_FORMAT)
        if (version := manifest["version"]) not in range(1, VERSION + 1):
            raise RewriteError(f"{path} has format {version}, and this rewriter reads up to {VERSION}")
        writer = manifest["release"] if version > 1 else "of format 1"
        for index, (name, needs) in enumerate(dict(manifest["needs"]).items()):
            code = archive.read(f"{index}/{_CODE}")
            precision = json.loads(archive.read(f"{index}/{_PRECISION}")) if version > 1 else precision_in(code)
            kind = dict(manifest.get("classes", {})).get(name, "")
            found[name] = Saved(writer, dict(needs), archive.read(f"{index}/{_OPTIONS}"), precision, code, kind)
        return found


def is_one(path: Path) -> bool:
    return zipfile.is_zipfile(path) and zipfile.Path(path, _MANIFEST).exists()


@contextmanager
def _as_a_bundle(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        *(zipfile.BadZipFile, zlib.error, pickle.UnpicklingError),
        *(EOFError, KeyError, TypeError, ValueError, NotImplementedError),
    ) as error:
        raise RewriteError(f"{path} is damaged, or was not written by rewriter.save ({summary(error)})") from error
