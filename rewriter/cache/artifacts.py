"""The artifacts that one model can draw on: its own, a loaded file's, other models' in this process, and the disk's."""

import json
import logging
import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import permutations
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from rewriter._torch.tensors import meets
from rewriter.cache.artifact import Artifact
from rewriter.cache.disk import digest, get_all, put
from rewriter.cache.key import Key, Unstorable
from rewriter.cache.requirements import first_difference
from rewriter.errors import summary
from rewriter.numerics.bisection import Culprit
from rewriter.plan.fallback import Trait
from rewriter.plan.graph import CACHE, FILE, SHARED, Names

if TYPE_CHECKING:
    from rewriter.options import Options

log = logging.getLogger("rewriter")
OpenFloats = list[frozenset[str]]  # the sets of floats that graphs have taken as inputs, the latest last
_GRAPHS, _FLOATS = "graph", "floats"
_TENSOR = re.compile(r"(\w+)\[(.*)\] on (.+)")  # among the traits of a key
_MOST_COPIES = 16  # of one artifact, under other names. A trace keeps the one that it runs.
_everyones: WeakSet["Cache"] = WeakSet()


def stop_sharing() -> None:
    """From now on, no model draws on the graphs of those that exist now. So it is as in a new process."""
    _everyones.clear()


class Cache:
    def __init__(self, options: "Options") -> None:
        self._options = options
        self._own: defaultdict[str, list[Artifact]] = defaultdict(list)  # by key
        self._dropped: set[str] = set()
        self.file: dict[str, Artifact] | None = None  # by name
        self.open_floats: defaultdict[str, OpenFloats] = defaultdict(list)  # by the name of the region's class
        self.open_integers: defaultdict[tuple[str, str], set[str]] = defaultdict(set)  # and by the function
        if options.is_for_real:
            _everyones.add(self)

    @property
    def _uses_the_disk(self) -> bool:
        return self._options.caches and not self._options.why_not_storable

    def find(
        self,
        key: Key,
        platform: str,
        names: Names,
        captured: Callable[..., Any],
        fakes: Sequence[Any],
        size: int,
        faults: Collection[Culprit],
    ) -> tuple[Artifact, str] | None:
        """One that serves the trace under way, with its origin. The trace gets its conditions as guards."""
        # What this model's copy has learnt of its sizes holds for the stored one too.
        ruled_out = self._dropped | {x.name for x in self._own[key.digest] if not x.graph.suits(size)}
        for found, origin in self._candidates(key, platform, names):
            is_sound = found.name not in ruled_out and found.left_out.issuperset(faults)
            if not (is_sound and not found.graph.is_at_fault and found.graph.suits(size)):
                continue
            if not meets(fakes, found.conditions):
                continue
            if found in self._own[key.digest] and found.names == names:
                return found, origin
            try:
                return self.add(found.for_trace(captured, fakes, names, self._options.checks, origin != FILE)), origin
            except Exception as error:
                log.info("stored code could not be set up: %s", summary(error))
        return None

    def _candidates(self, key: Key, platform: str, names: Names) -> Iterator[tuple[Artifact, str]]:
        """From each place, those for the smallest calls come first."""
        own = sorted(self._own[key.digest], key=lambda x: (x.names != names, x.size))
        yield from ((x, SHARED) for x in own)
        in_the_file = (x for x in (self.file or {}).values() if x.key and x.key.digest == key.digest)
        yield from ((x, FILE) for x in sorted(in_the_file, key=lambda x: x.size))
        for other in [x for x in list(_everyones) if x is not self and self._options.is_for_real]:
            yield from ((x, SHARED) for x in other._own.get(key.digest, ()) if _is_lasting(x))
        on_disk: list[Artifact] = []
        for pickled in get_all(_GRAPHS, self._disk_key(key, platform)) if self._uses_the_disk else ():
            with suppress(Exception):
                on_disk.append(pickle.loads(pickled))
        yield from ((x, CACHE) for x in sorted(on_disk, key=lambda x: x.size))

    def _disk_key(self, key: Key, platform: str) -> str:
        """Machines that can run the same code may share a folder, and still prefer other kernels."""
        return digest(key.digest, self._options.fingerprint(platform))

    def add(self, artifact: Artifact) -> Artifact:
        own = self._own[artifact.key.digest if artifact.key else ""]
        own.append(artifact)
        if len(copies := [x for x in own if x.name == artifact.name]) > _MOST_COPIES:
            own.remove(copies[1])
        return artifact

    def put(self, artifact: Artifact) -> str:
        """Writes one that has run, and so has passed its check, to the disk. Returns why it cannot, if so."""
        try:
            if self._uses_the_disk and _is_lasting(artifact):
                self._put(artifact, artifact.pickled())
        except Unstorable as error:
            return str(error)
        return ""

    def drop(self, artifact: Artifact) -> None:
        self._dropped.add(artifact.name)
        if self._uses_the_disk:
            self._put(artifact, None)

    def _put(self, artifact: Artifact, pickled: bytes | None) -> None:
        if artifact.key:
            put(_GRAPHS, self._disk_key(artifact.key, artifact.graph.plan.platform), artifact.name, pickled)

    def artifacts(self) -> list[Artifact]:
        """All that it has used or loaded and that have not failed, the loaded ones first."""
        every = [*(self.file or {}).values(), *(x for some in self._own.values() for x in some)]
        return [x for x in every if x.name not in self._dropped and not x.graph.is_at_fault]

    def why_not_in_the_file(self, key: Key) -> str:
        """How the key differs from that of the file's most similar graph. Empty if only the code does."""
        keys = [x.key for x in (self.file or {}).values() if x.key]
        if key.digest in (x.digest for x in keys):
            return "the file's graph is for other sizes"
        traits: Mapping[str, str] = max(
            (x.traits for x in keys),
            key=lambda x: (-len(x.keys() ^ key.traits.keys()), len(x.items() & key.traits.items())),
            default={},
        )
        gone, new = ([x for x in some if x not in others] for some, others in permutations([traits, key.traits]))
        then = (
            {**traits, **dict(zip(new, map(traits.__getitem__, gone), strict=True))}
            if len(new) == len(gone)
            else traits
        )
        changes = (_difference(name, then[name], now) for name, now in key.traits.items() if name in then)
        inputs = f"it takes {new[0]}, which the file's graph does not" if traits and len(new) > len(gone) else None
        inputs = f"the file's graph takes {gone[0]}, which it does not" if len(new) < len(gone) else inputs
        return "; ".join(filter(None, [inputs, next(filter(None, changes), None)]))

    def note_open_floats(self, kind: str, floats: frozenset[str]) -> None:
        if floats and floats not in self.open_floats[kind]:
            self.open_floats[kind].append(floats)
            if self._uses_the_disk:
                put(_FLOATS, digest(kind), digest(sorted(floats)), json.dumps(sorted(floats)).encode())

    def stored_open_floats(self, kind: str) -> OpenFloats:
        """Only a hint at which graphs to look for: a process that starts at another strength needs the open one."""
        on_disk = get_all(_FLOATS, digest(kind)) if self._uses_the_disk else ()
        return sorted((frozenset(json.loads(text)) for text in on_disk), key=len)

    def close(self) -> None:
        self._own.clear()


def _difference(name: str, then: str, now: str) -> str | None:
    if (was := _TENSOR.fullmatch(then)) and (found := _TENSOR.fullmatch(now)) and was[3] == found[3]:
        if was[1] != found[1]:
            return f"the dtype of {name} was {was[1]}, and is {found[1]} now"
        old, new = (x[2].replace("any", "2 or more").split(", ") for x in (was, found))
        for axis, (size, other) in enumerate(zip(old, new, strict=True) if len(old) == len(new) else ()):
            if size != other:
                return f"axis {axis} of {name} was {size}, and is {other} now"
    return first_difference({name: then}, {name: now})


def _is_lasting(artifact: Artifact) -> bool:
    return all(Trait.LASTING in fallback.kind.traits for fallback in artifact.graph.plan.fallbacks)
