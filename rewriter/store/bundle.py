"""The file that `save` writes. It is a zip archive of a manifest in JSON, which any release can read, and pickles."""

import json
import pickle
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rewriter.errors import RewriteError, summary
from rewriter.plan.graph import Fallback, Plan
from rewriter.store.requirements import Requirements
from rewriter.store.trace import StoredTrace

VERSION = 1
_FORMAT, _MANIFEST, _OPTIONS, _CONTENTS = "rewriter compiled model", "manifest.json", "options.pickle", "code.pickle"


@dataclass
class SavedRegion:
    kind: str  # its class
    traces: list[str]  # by name; all that it has run
    runs: list[str]  # the graphs that its report is about, by name
    fallbacks: list[Fallback]
    remark: str
    is_matchless: bool


@dataclass
class Contents:
    regions: Mapping[str, SavedRegion]
    traces: Mapping[str, StoredTrace]
    libraries: Mapping[str, Mapping[str, bytes]] = field(repr=False)  # by platform
    glue: Mapping[str, Plan]  # the near misses between the blocks
    precision: Mapping[str, Any] | None = None  # the choice for each linear, with a version of its own


@dataclass
class Saved:
    """One model. Nothing in it is unpickled until it is asked for, so that another release's file is refused first."""

    needs: Mapping[str, Requirements]  # by platform
    pickled_options: bytes = field(repr=False)
    pickled_contents: bytes = field(repr=False)

    def options(self) -> dict[str, Any]:
        """Without any that name what this process does not have, such as a rule of the user's."""
        found = {}
        for name, pickled in pickle.loads(self.pickled_options).items():
            try:
                found[name] = pickle.loads(pickled)
            except (ImportError, AttributeError):
                continue
        return found

    def contents(self) -> Contents:
        return pickle.loads(self.pickled_contents)


def write(path: Path, components: Mapping[str, Saved]) -> None:
    needs = {name: saved.needs for name, saved in components.items()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_MANIFEST, json.dumps({"format": _FORMAT, "version": VERSION, "needs": needs}, indent=1))
        for index, saved in enumerate(components.values()):
            archive.writestr(f"{index}/{_OPTIONS}", saved.pickled_options)
            archive.writestr(f"{index}/{_CONTENTS}", saved.pickled_contents)


def read(path: Path) -> dict[str, Saved]:
    with _as_a_bundle(path), zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read(_MANIFEST))
        if manifest["format"] != _FORMAT:
            raise KeyError(_FORMAT)
        if manifest["version"] != VERSION:
            raise RewriteError(f"{path} has format {manifest['version']}, and this rewriter reads {VERSION}")
        return {
            name: Saved(dict(needs), archive.read(f"{index}/{_OPTIONS}"), archive.read(f"{index}/{_CONTENTS}"))
            for index, (name, needs) in enumerate(dict(manifest["needs"]).items())
        }


@contextmanager
def _as_a_bundle(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError, NotImplementedError) as error:
        raise RewriteError(f"{path} is damaged, or was not written by rewriter.save ({summary(error)})") from error
