"""The file that `save` writes. It is a zip archive of a manifest in JSON, which any release can read, and a pickle."""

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
from rewriter.plan.graph import Fallback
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


def write(path: Path, needs: Mapping[str, Requirements], options: bytes, contents: Contents) -> None:
    """`needs` goes by platform."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_MANIFEST, json.dumps({"format": _FORMAT, "version": VERSION, "needs": needs}, indent=1))
        archive.writestr(_OPTIONS, options)
        archive.writestr(_CONTENTS, pickle.dumps(contents))


class Bundle:
    """Nothing in it is unpickled until it is asked for, so that a file from another release is refused first."""

    def __init__(self, path: Path) -> None:
        with _as_a_bundle(path), zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["format"] != _FORMAT:
                raise KeyError(_FORMAT)
            if manifest["version"] != VERSION:
                raise RewriteError(f"{path} has format {manifest['version']}, and this rewriter reads {VERSION}")
            self.needs: Mapping[str, Requirements] = dict(manifest["needs"])
            self._options, self._contents = archive.read(_OPTIONS), archive.read(_CONTENTS)

    def options(self) -> dict[str, Any]:
        """Without any that name what this process does not have, such as a rule of the user's."""
        found = {}
        for name, pickled in pickle.loads(self._options).items():
            try:
                found[name] = pickle.loads(pickled)
            except (ImportError, AttributeError):
                continue
        return found

    def contents(self) -> Contents:
        return pickle.loads(self._contents)


@contextmanager
def _as_a_bundle(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError, NotImplementedError) as error:
        raise RewriteError(f"{path} is damaged, or was not written by rewriter.save ({summary(error)})") from error
